"""Shards in, model out: models, losses, metrics and the loop."""
