"""Labelled volumes: finding them, choosing how to preprocess them, the cache, and patches."""
