"""What a stored graph may hold. It can name only operators that compute on tensors, so opening one is safe."""

import re
from math import prod

from neuronscope.runtime.executor.arguments import decode_scalar
from neuronscope.runtime.fences.pytorch import argument_types, find_operator
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node, Symbol, View
from neuronscope.runtime.ops import work_of
from neuronscope.traces.errors import FileError
from neuronscope.traces.files import PathLike
from neuronscope.traces.settings.dtypes import NARROW_FLOATS, SIZE_BYTES
from neuronscope.traces.settings.workload import PHASES

MAX_ELEMENTS = 2**46
MAX_AXES = 64
# Operators that touch files or print take their target as text. Text is allowed only where it picks a variant.
_TEXT_ARGUMENTS = frozenset(
    ("approximate", "rounding_mode", "reduce", "mode", "side", "norm", "UPLO", "driver", "interpolation")
)
# PyTorch's own namespaces beside ATen reach other processes, files and raw memory.
_INTERNAL = re.compile(
    r"_|prim|c10d|profiler|inductor|symm_mem|debug|rngprims|static_runtime|export|higher_order|mkl|onednn|sparse|quantiz|neuronscope"
)
_NOT_COMPUTING = re.compile(
    r"_?(print|from_file|save|warn|set($|_)|resize|cufft|pin_memory|manual_seed|test_|record_stream|backward)"
)


def why_not_storable(node: Node) -> str | None:
    namespace, _, name = node.op.partition(".")
    for argument, value in node.arguments.items():
        for text in (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, str)):
            is_message = namespace == "aten" and argument in ("assert_msg", "api_name")
            if not (is_message or (argument in _TEXT_ARGUMENTS and re.fullmatch(r"\w*", text))):
                return f"whose argument '{argument}' is text"
    is_plain = all(re.fullmatch(r"(?!__\w+__$)\w+", part) for part in (namespace, node.overload)) and re.fullmatch(
        r"\w+", name
    )
    is_internal = _NOT_COMPUTING.match(name) if namespace == "aten" else _INTERNAL.match(namespace)
    if node.gradient or not is_plain or (is_internal and node.op != "neuronscope.digest"):
        return "which is not such an operator"
    return None


def check_operators(graph: Graph, path: PathLike) -> None:
    for node in (*graph.prelude, *graph.nodes):
        if reason := why_not_storable(node):
            raise FileError(
                f"{path} cannot hold {node.op}, {reason}: a program may only compute on tensors. Use "
                "`neuron-profile run` on the model itself."
            )


def _check_view(view: View, graph: Graph) -> None:
    is_sound = (
        len(view.shape) == len(view.strides) <= MAX_AXES
        and min((view.buffer, view.offset, *view.shape, *view.strides)) >= 0
    )
    if is_sound and view.dtype in SIZE_BYTES and prod(length or 1 for length in view.shape) <= MAX_ELEMENTS:
        buffer = graph.buffers[view.buffer]
        if not view.elements or (view.offset + view.span) * SIZE_BYTES[view.dtype] <= buffer.size_bytes:
            return
    raise ValueError(f"the tensor {view} is malformed")


def _check_arguments(node: Node) -> None:
    """PyTorch's kernels trust a number that is given as a type, and may crash on it."""
    function = find_operator(node.op, node.overload)
    for name, (kind, is_optional) in argument_types(function).items() if function else ():
        value = node.get(name) if is_optional else node[name]
        for item in (item for item in (value if isinstance(value, tuple) else (value,)) if item is not None):
            is_symbol = isinstance(item, Symbol) and decode_scalar(item) is not None
            if kind != "number" and ("Tensor" in kind) != isinstance(item, View):
                raise ValueError(f"the {name} of {node.op} is malformed")
            if re.search("ScalarType|Layout|MemoryFormat|Device", kind) and not is_symbol:
                raise ValueError(f"the {name} of {node.op} is malformed")


def check_structure(graph: Graph) -> None:
    """Any exception means that the file is damaged."""
    if not all(0 <= buffer.elements <= MAX_ELEMENTS and buffer.dtype in SIZE_BYTES for buffer in graph.buffers):
        raise ValueError("a buffer is malformed")
    known = {at for at, buffer in enumerate(graph.buffers) if buffer.kind in (*FIXED_KINDS, "state")}
    known |= {view.buffer for view in graph.inputs}
    for node in (
        *graph.prelude,
        *graph.nodes,
        Node("", {"outputs": graph.outputs, "inputs": graph.inputs}, traits=("executor",)),
    ):
        for view in (*node.operands, *node.written):
            _check_view(view, graph)
        if any(view.buffer not in known for view in node.operands):
            raise ValueError(f"{node.op or 'the output'} reads a tensor that nothing has made")
        known.update(view.buffer for view in node.written)
        if any(view and view.elements != view.distinct_elements for view in node.outputs):
            raise ValueError(f"the result of {node.op} overlaps itself")
        _check_arguments(node)
        if not node.is_executor_only:
            work_of(node)
    trees = (graph.input_tree, graph.inputs), (graph.output_tree, graph.outputs)
    counts = graph.microbatches, graph.workload.batch, graph.workload.items
    if any(len([*tree.tensor_paths()]) != len(views) for tree, views in trees) or not all(
        0 < count < 2**40 for count in counts
    ):
        raise ValueError("its inputs, outputs or sizes contradict one another")
    if (
        graph.workload.phase not in PHASES
        or graph.narrowed_to not in (None, *NARROW_FLOATS)
        or len(graph.call_shapes) < len(graph.batched_inputs)
    ):
        raise ValueError("its settings are malformed")
