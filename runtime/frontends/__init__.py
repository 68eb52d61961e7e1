"""Front ends turn a model, in whatever form it comes, into a graph."""
