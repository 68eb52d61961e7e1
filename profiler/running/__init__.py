"""Load a MODEL, estimate its time, and check that it fits."""
