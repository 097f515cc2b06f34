"""Models. Importing this package registers the classifiers with timm."""

from .. import moves
from .checkpoints.checkpoint import Checkpoint, Description, read_checkpoint
from .deploy.folding import merge_for_inference
from .deploy.inference import FastInference
from .deploy.trained import TrainedClassifier, load_classifier
from .factory import create_model, load_model
from .image.flash_internimage import FlashInternImage
from .image.replknet import RepLKNet
from .image.slak import SLaK
from .image.unireplknet import UniRepLKNet
from .interpolation.frame_interpolator import FrameInterpolator
from .interpolation.sepconv import SepConv
from .interpolation.sepconv_base import SepConvBase
from .interpolation.sepconv_lite import SepConvLite
from .interpolation.sepconv_plus import SepConvPlus
from .layers.growth import grow_kernels, slow_new_taps
from .segmentation.upernet import UPerNet
from .video.csn import CSN
from .video.replknet3d import RepLKNet3d
from .video.x3d import X3D

__all__ = [
    "CSN",
    "X3D",
    "Checkpoint",
    "Description",
    "FastInference",
    "FlashInternImage",
    "FrameInterpolator",
    "RepLKNet",
    "RepLKNet3d",
    "SLaK",
    "SepConv",
    "SepConvBase",
    "SepConvLite",
    "SepConvPlus",
    "TrainedClassifier",
    "UPerNet",
    "UniRepLKNet",
    "create_model",
    "grow_kernels",
    "load_classifier",
    "load_model",
    "merge_for_inference",
    "read_checkpoint",
    "slow_new_taps",
]

__getattr__ = moves.attributes_of(__name__)
