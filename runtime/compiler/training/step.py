"""Put a training step together from a sharded forward graph, and divide its kernels among the stages."""

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.compiler.memory import TrainingPasses, plan_memory
from neuronscope.runtime.compiler.program import Stage
from neuronscope.runtime.compiler.training.backward import differentiate
from neuronscope.runtime.compiler.training.recompute import recompute
from neuronscope.runtime.compiler.training.sequence_parallel import split_tokens
from neuronscope.runtime.compiler.training.sharded_weights import shard_weights
from neuronscope.runtime.compiler.training.split_loss import split_loss
from neuronscope.runtime.compiler.training.stages import Staged, assign_stages, divide_kernels
from neuronscope.runtime.compiler.training.update import with_update
from neuronscope.runtime.ir.graph import Graph, View
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import NARROW_FLOATS
from neuronscope.traces.settings.options import Options

_NARROW_STATE = (
    "The weights are updated in 16 bits, and any optimizer state is kept so. Mixed-precision recipes keep both in "
    "FP32, which with AdamW takes 18 bytes a trained parameter in place of 8: add --master-weights."
)
_FLATTERS_ZERO_3 = (
    "the time may be too low, since the exchanges of --zero 3 are taken to cost the kernels beside them no bandwidth."
)


def lay_out_forward(graph: Graph, options: Options) -> Staged:
    """Make the changes to the forward pass that the backward pass must follow."""
    graph = split_loss(graph, options.ranks)
    if options.sequence_parallel:
        graph = split_tokens(graph, options.ranks)
    if options.zero and options.dp == 1:
        graph = graph.noting(Note.warning(f"--zero {options.zero} has no effect without --dp."))
    has_narrow_weights = any(buffer.is_trainable and buffer.dtype in NARROW_FLOATS for buffer in graph.buffers)
    if options.master_weights and not has_narrow_weights:
        graph = graph.noting(Note.warning("--master-weights has no effect on FP32 weights. Add --dtype bf16."))
    if has_narrow_weights and not options.master_weights and options.optimizer != "none":
        graph = graph.noting(Note(_NARROW_STATE))
    return assign_stages(graph, options.pp)


def training_step(forward: Graph, tied: list[list[int]], options: Options) -> Graph:
    """Append the backward pass and the update."""
    graph, gradients = differentiate(forward)
    graph = _mark_saved_activations(recompute(graph, options.recompute))
    shares: dict[int, View] = {}
    if options.zero == 3 and options.dp > 1:
        graph, shares = shard_weights(graph, options.dp)
        graph = graph.noting(Note.warning(_FLATTERS_ZERO_3))
    return drop_dead_code(with_update(graph, gradients, options, tied=tied, shares=shares))


def _mark_saved_activations(graph: Graph) -> Graph:
    """Mark what the forward pass makes and the backward pass reads."""
    made = {view.buffer for node in graph.nodes if "backward" not in node.traits for view in node.written}
    read = {view.buffer for node in graph.nodes if "backward" in node.traits for view in node.operands}
    buffers = list(graph.buffers)
    for buffer in made & read:
        if buffers[buffer].kind == "activation":
            buffers[buffer] = replace(buffers[buffer], purpose="saved activations")
    return replace(graph, buffers=tuple(buffers))


def training_stages(graph: Graph, kernels: list[Kernel], options: Options, sbuf_bytes: int | None) -> tuple[Stage, ...]:
    """Plan each stage's memory. Under one-forward-one-backward, a stage holds a batch for itself and each later one."""
    outputs = {view.buffer for view in graph.delivered}
    stages = []
    for number, (forward, backward, update) in enumerate(divide_kernels(graph, kernels, options.pp)):
        own_kernels = forward + backward + update
        passes = TrainingPasses(
            first_backward=len(forward),
            first_update=len(forward) + len(backward),
            batches_held=min(options.pp - number, options.grad_accum),
        )
        stages.append(Stage(own_kernels, plan_memory(graph, own_kernels, sbuf_bytes, leaving=outputs, passes=passes)))
    return tuple(stages)
