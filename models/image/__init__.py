"""Image classifiers, a file for each family."""
