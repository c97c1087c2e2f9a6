"""Photos and votes in, views out: data sets, stages and the Dask build."""
