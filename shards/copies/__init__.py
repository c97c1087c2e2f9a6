"""Finds copies and bursts, so that they stay on one side of a split."""
