"""The results that the Python API returns."""
