"""Record what a PyTorch model does as a graph.

Nothing here reads a model's source. The model really runs, and each operator that it calls is intercepted and added
to a graph. Python's own control flow is therefore recorded as it ran, and each value that Python read from a tensor
becomes a guard: a node that stops a later call in which that value differs.

There are two ways in:

- `call` captures one call of a model on example inputs, and then undoes what the call changed.
- `watch` records the user's own program as it runs, and must not change what that computes. `steps` joins its
  recordings into a training step when the program runs a backward pass.

Both use the same mechanism. An operator passes through these modules in order:

- `recorder` turns interception on for a thread, and notes which module is being called.
- `function_mode` sees each PyTorch function that Python calls, before autograd does.
- `operator_mode` sees each ATen operator after autograd, and decides whether to record it whole or in pieces.
- `recording` runs the operator, on real values or through `shape_only`, and makes its node. `locations` gives the
  node its module path and source line.
- `builder` turns the node's tensors into views of the graph's buffers.
"""
