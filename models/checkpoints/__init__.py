"""Our checkpoint format, other projects' weight files, and downloads."""
