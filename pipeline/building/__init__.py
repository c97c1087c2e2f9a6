"""Plans a build or a rerun, and runs it a shard at a time."""
