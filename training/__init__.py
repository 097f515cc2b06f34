"""Training and evaluation: Hydra configs drive Lightning."""

from .. import moves

__getattr__ = moves.attributes_of(__name__)
