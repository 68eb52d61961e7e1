"""The kinds of core. Each says how long a kernel takes on it."""
