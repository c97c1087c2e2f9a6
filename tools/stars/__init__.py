"""`foveal stars`: from scores to star ratings in XMP sidecars."""
