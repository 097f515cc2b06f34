"""The settings' types, and Hydra's composition of them."""

from ... import moves

__getattr__ = moves.attributes_of(__name__)
