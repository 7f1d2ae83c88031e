"""Where work runs: in this process, or on dask workers with one device each."""
