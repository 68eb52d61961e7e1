"""The `.nsprog` file, which holds a captured graph."""
