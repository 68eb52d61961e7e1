"""Capture ONNX models.

The file's nodes are run with PyTorch's operators while those are recorded, so an ONNX model gives the same kind of
graph as a PyTorch model. A file passes through these modules in order:

- `reading` checks the file and turns it into the records of `graph`. `stored` reads its tensors, `names` gives
  each node a module path, and `selections` undoes a spelling of tf2onnx's.
- `support` lists whatever cannot be run.
- `inputs` finds what the graph shows about its inputs, from which examples are made up.
- `module` wraps the graph as a PyTorch module, whose parameters `weights` picks out.
- `interpreter` walks the nodes, and `operators` translates them. `known` keeps arithmetic on shapes out of the
  recording, and `attention` joins spelled-out attention into one operator.
"""
