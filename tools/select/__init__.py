"""`foveal select`: keeps the best of the scored photos."""
