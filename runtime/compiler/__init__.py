"""The compiler's passes, each of which turns a graph into a graph. `pipeline` runs them in order."""
