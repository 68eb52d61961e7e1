"""Passes from graph to graph, and `pipeline`, which runs them in order."""
