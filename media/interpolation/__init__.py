"""From a file to a file with more frames."""

from ... import moves

__getattr__ = moves.attributes_of(__name__)
