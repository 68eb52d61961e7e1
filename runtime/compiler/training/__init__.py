"""A training step from a forward graph: the `loss`, the `backward` pass and the `update`.

The backward pass is derived from the graph after it has been sharded and cast, so it follows both.
"""
