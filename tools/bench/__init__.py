"""`foveal bench`: times the commands beside a plain baseline, on the same photos."""
