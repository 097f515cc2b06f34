"""Frame interpolators, and running them on frames of any size."""
