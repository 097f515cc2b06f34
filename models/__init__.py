"""Models. Importing this package registers them with timm."""

from .checkpoint import Checkpoint, Description, read_checkpoint
from .factory import create_model, load_model
from .replknet import RepLKNet

__all__ = ["Checkpoint", "Description", "RepLKNet", "create_model", "load_model", "read_checkpoint"]
