"""Images with masks: the layouts of their folders, the classes that their values stand for, and crops."""
