"""A package, so that under `python -m pytest` the source folder of this name does not hide the fixtures."""
