"""Mixtures of experts, with no knowledge of any model.

`routing` turns experts that are written as dense products into grouped matmuls, and `static_shapes` pads those as a
Neuron core must. `--ep` is a part of the sharding pass, in `shard/experts.py`.
"""
