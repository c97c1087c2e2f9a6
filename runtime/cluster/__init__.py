"""Runs tasks on Dask: on this machine, or on the user's own cluster."""
