"""Video classifiers, a file for each family."""
