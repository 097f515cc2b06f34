"""Reading and writing medical volumes, as NIfTI files. This needs the extra `medical`."""
