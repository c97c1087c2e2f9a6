"""Exports a store as WebDataset tars that need no Foveal to read."""
