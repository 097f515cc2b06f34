"""Frame triplets, from footage or generated."""

from .... import moves

__getattr__ = moves.attributes_of(__name__)
