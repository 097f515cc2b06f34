"""Inference forms of trained models: folded, captured or exported."""
