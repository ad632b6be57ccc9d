"""The Python API. The `voxmood` package exports its names, and imports each on first use."""
