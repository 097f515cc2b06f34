"""Models. Importing this package registers the classifiers with timm."""

from .checkpoint import Checkpoint, Description, read_checkpoint
from .factory import create_model, load_model
from .replknet import RepLKNet
from .sepconv import SepConv
from .sepconv_lite import SepConvLite
from .sepconv_plus import SepConvPlus

__all__ = [
    "Checkpoint",
    "Description",
    "RepLKNet",
    "SepConv",
    "SepConvLite",
    "SepConvPlus",
    "create_model",
    "load_model",
    "read_checkpoint",
]
