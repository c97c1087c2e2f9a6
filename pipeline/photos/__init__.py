"""Finds photo files, and decodes them."""
