"""`foveal reproduce`: trains what the two papers' tables need, and writes the tables."""
