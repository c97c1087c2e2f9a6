"""`foveal score`: from its arguments to rows of scores, on this machine or on a cluster."""
