"""Listing, reading and safely writing files of any kind."""
