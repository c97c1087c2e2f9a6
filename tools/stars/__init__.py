"""Star ratings in XMP: writing them from scores, and reading those that a person set."""
