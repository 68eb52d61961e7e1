"""Run a compiled graph on real tensors."""
