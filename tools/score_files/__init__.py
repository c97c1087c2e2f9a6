"""Files of scores: their rows, reading, writing, checking and groups. It imports no torch."""
