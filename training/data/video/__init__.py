"""Labelled videos."""
