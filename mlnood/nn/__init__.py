"""From images to concept outputs: running networks, and training them.

images, batches     picture files and their labels; any inputs in batches
pooling             features as vectors
reader              any modules' outputs in mlnood's layout
outputs             those of a whole data set; network and detector as one module
labels              labels that the rules determine
backbones, heads    the two halves of a concept network
network             the whole of one
losses, training    what training minimises, and `train`
frozen, end_to_end  its two ways: the heads alone, or with their backbones
"""

from mlnood.nn.backbones import ConvNet, Pretrained, jitter
from mlnood.nn.images import ImageFiles, labelled_images, read_image
from mlnood.nn.labels import accuracy, derive_labels
from mlnood.nn.losses import RuleLoss
from mlnood.nn.module import DetectorModule
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.outputs import Outputs, collect
from mlnood.nn.reader import Reader
from mlnood.nn.training import train

__all__ = [
    "ConceptNetwork",
    "ConvNet",
    "DetectorModule",
    "ImageFiles",
    "Outputs",
    "Pretrained",
    "Reader",
    "RuleLoss",
    "accuracy",
    "collect",
    "derive_labels",
    "jitter",
    "labelled_images",
    "read_image",
    "train",
]
