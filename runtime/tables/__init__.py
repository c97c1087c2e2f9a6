"""Reads people's tables, and matches the names in them to photos."""
