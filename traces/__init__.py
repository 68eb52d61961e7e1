"""The data that all parts agree on."""
