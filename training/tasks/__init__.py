"""What is learnt and how it is scored, a file for each task."""

from ... import moves

__getattr__ = moves.attributes_of(__name__)
