"""Execute a compiled graph on real tensors."""
