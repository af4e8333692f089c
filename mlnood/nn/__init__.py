"""From images to concept outputs: running networks, and training them.

images, batches     picture files and their labels; any inputs in batches
pooling             features as vectors
outputs             any modules' outputs in mlnood's layout; network and detector as one module
labels              labels that the rules determine
backbones, network  a concept network, and backbones for it
losses, training    its heads, trained alone or end to end
"""

from mlnood.nn.backbones import ConvNet, Pretrained, jitter
from mlnood.nn.images import ImageFiles, labelled_images, read_image
from mlnood.nn.labels import accuracy, derive_labels
from mlnood.nn.losses import RuleLoss
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.outputs import DetectorModule, Outputs, Reader, collect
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
