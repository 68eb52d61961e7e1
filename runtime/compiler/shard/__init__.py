"""`--tp`: tensor parallelism as a pass over the graph, with no knowledge of any model.

For each matmul with a weight, the pass asks whether a rank could compute just its own slice of that matmul's inner
axis, and follows the question backwards through heads, rotary embeddings, caches and gates (`slicer`). If it ends at
the output axes of earlier weights, those layers are split by columns and this one by rows, with one all-reduce after
it, which is Megatron-LM's layout. Layers whose results are added, such as a layer and its adapter, share that
all-reduce (`sums`). Whatever else reads a sliced tensor must do without the whole of it (`readers`). Large weights that
are left over are split by columns and gathered (`rewrite`). `partial_sums` writes the collectives that end a split by
rows, `split_caches` converts the caches, and `replacements` holds the new nodes.
"""
