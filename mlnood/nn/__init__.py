"""From images to concept outputs: running networks, and training them.

decoding, images         one picture file; many, with their labels
batches, pooling         any inputs in batches; features as vectors
reader                   any modules' outputs in mlnood's layout
outputs, module          those of a whole data set; network and detector as one module
labels                   labels that the rules determine
backbones, heads         the two halves of a concept network
checkpoints, pretrained  a Hugging Face model's files, and its backbone
detection, resnet        a Hugging Face object detector, from pictures to boxes; DETR without timm
views, measurements      the parts of a picture that concepts see; the user's own numbers
network                  the whole of a concept network
losses, training         what training minimises, and `train`
frozen, end_to_end       its two ways: the heads alone, or with their backbones
prompts, words           how concepts are asked of an image-text model, and `from_words`
sharpening, choosing     words corrected by labels; for each concept, words or labels
findings                 each concept's accuracy, and whether it only echoes the target
learning                 from a folder of pictures to a detector
"""

from mlnood.nn.backbones import ConvNet, jitter
from mlnood.nn.decoding import read_image
from mlnood.nn.detection import ObjectDetector
from mlnood.nn.findings import own_evidence
from mlnood.nn.images import ImageFiles, labelled_images
from mlnood.nn.labels import accuracy, derive_labels
from mlnood.nn.learning import Learned, learn
from mlnood.nn.losses import RuleLoss
from mlnood.nn.module import DetectorModule
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.outputs import Outputs, collect
from mlnood.nn.pretrained import Pretrained
from mlnood.nn.reader import Reader
from mlnood.nn.training import train
from mlnood.nn.words import from_words

__all__ = [
    "ConceptNetwork",
    "ConvNet",
    "DetectorModule",
    "ImageFiles",
    "Learned",
    "ObjectDetector",
    "Outputs",
    "Pretrained",
    "Reader",
    "RuleLoss",
    "accuracy",
    "collect",
    "derive_labels",
    "from_words",
    "jitter",
    "labelled_images",
    "learn",
    "own_evidence",
    "read_image",
    "train",
]
