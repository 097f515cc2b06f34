"""Data sets, their preprocessing and their loaders."""

from ... import moves

__getattr__ = moves.attributes_of(__name__)
