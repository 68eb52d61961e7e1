"""The memory that a training step holds whatever its batch. It lets a search skip layouts without compiling them."""

from neuronscope.runtime.compiler.training.update import OPTIMIZER_STATES
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.settings.options import Options

STATE_KINDS = ("weights", "gradients", "optimizer state")


class TrainingState:
    """The weights, gradients and optimizer state of a forward graph that is to be trained."""

    def __init__(self, graph: Graph) -> None:
        used = {view.buffer for node in graph.nodes for view in node.operands}
        self._weights = [buffer for index, buffer in enumerate(graph.buffers) if buffer.is_parameter and index in used]

    def least_bytes(self, options: Options) -> float:
        """Return what each core holds if every tensor divides evenly among the cores that share it."""
        weight_bytes = gradient_bytes = optimizer_bytes = 0
        for weight in self._weights:
            if not weight.is_trainable:
                if not options.rounds and not weight.stored_as:  # Otherwise it may be stored in fewer bytes.
                    weight_bytes += weight.size_bytes
                continue
            weight_bytes += weight.size_bytes
            optimizer = weight.optimizer or options.optimizer or "adamw"
            has_master = options.master_weights and SIZE_BYTES[weight.dtype] < SIZE_BYTES["fp32"]
            size_bytes = weight.elements * SIZE_BYTES["fp32"] if has_master else weight.size_bytes
            gradient_bytes += size_bytes
            if optimizer != "none":
                optimizer_bytes += size_bytes * (OPTIMIZER_STATES[optimizer] + has_master)
        replica_bytes = (weight_bytes + gradient_bytes) / (options.dp if options.zero == 3 else 1)
        replica_bytes += optimizer_bytes / (options.dp if options.zero else 1)
        return replica_bytes / (options.ranks * options.pp)
