"""What a stored graph may hold. It can name only operators that compute on tensors, so opening one is safe."""

import re
from math import isfinite, prod

from neuronscope.runtime.executor.arguments import decode_scalar
from neuronscope.runtime.fences.pytorch import argument_types, find_operator
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Buffer, Graph, Node, Scalar, Symbol, Tree, View
from neuronscope.runtime.ir.storage import is_format
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.runtime.ops.flex_attention import FLEX_ATTENTION
from neuronscope.traces.errors import DamageError, FileError, NeuronscopeError, describe
from neuronscope.traces.files import PathLike
from neuronscope.traces.settings.dtypes import NARROW_FLOATS, SIZE_BYTES
from neuronscope.traces.settings.workload import PHASES

MAX_ELEMENTS = 2**46
MAX_AXES = 64
MAX_COUNT = 2**40

# Operators that touch files or print take their target as text. Text is allowed only where it picks a variant.
_TEXT_ARGUMENTS = frozenset(
    ("approximate", "rounding_mode", "reduce", "mode", "side", "norm", "UPLO", "driver", "interpolation")
)
# PyTorch's own namespaces beside ATen reach other processes, files and raw memory.
_INTERNAL_NAMESPACE = re.compile(
    r"_|prim|c10d|profiler|inductor|symm_mem|debug|rngprims|static_runtime|export|higher_order|mkl|onednn|sparse"
    r"|quantiz|neuronscope"
)
_NOT_COMPUTING = re.compile(
    r"_?(print|from_file|save|warn|set($|_)|resize|cufft|pin_memory|manual_seed|test_|record_stream|backward)"
)
_WORD = re.compile(r"\w+")
_WORD_BUT_NOT_DUNDER = re.compile(r"(?!__\w+__$)\w+")
_SYMBOL_TYPE = re.compile("ScalarType|Layout|MemoryFormat|Device")

_MALFORMED_OPERAND_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError)
"""A cost rule trusts its operator's arguments, and fails in one of these ways if their shapes or types are wrong."""


def check_operators(graph: Graph, path: PathLike) -> None:
    """Raise if the graph names an operator that could do anything but compute on tensors."""
    for node in (*graph.prelude, *graph.nodes):
        if reason := _why_not_storable(node):
            raise FileError(
                f"{path} cannot hold {node.op}, {reason}: a program may only compute on tensors. Use "
                "`neuron-profile run` on the model itself."
            )


def _why_not_storable(node: Node) -> str | None:
    if node.op == FLEX_ATTENTION and not node.gradient:
        return None  # Its text is formulas, in which the executor allows only element-wise operators.
    namespace, _, name = node.op.partition(".")
    for argument, value in node.arguments.items():
        for item in _items_of(value):
            if isinstance(item, str) and not _is_harmless_text(namespace, argument, item):
                return f"whose argument '{argument}' is text"
    has_plain_name = (
        _WORD_BUT_NOT_DUNDER.fullmatch(namespace)
        and _WORD.fullmatch(name)
        and _WORD_BUT_NOT_DUNDER.fullmatch(node.overload)
    )
    is_internal = _NOT_COMPUTING.match(name) if namespace == "aten" else _INTERNAL_NAMESPACE.match(namespace)
    if node.gradient or not has_plain_name or (is_internal and operator_of(node).family != "guard"):
        return "which is not such an operator"
    return None


def _is_harmless_text(namespace: str, argument: str, text: str) -> bool:
    is_message = namespace == "aten" and argument in ("assert_msg", "api_name")
    picks_variant = argument in _TEXT_ARGUMENTS and re.fullmatch(r"\w*", text) is not None
    return is_message or picks_variant


def _items_of(argument: Argument) -> tuple[Scalar, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def check_structure(graph: Graph) -> None:
    """Raise `DamageError` unless the graph is one that the compiler and the executor can safely take."""
    if not all(_is_sound_buffer(buffer) for buffer in graph.buffers):
        raise DamageError("a buffer is malformed")

    made = {number for number, buffer in enumerate(graph.buffers) if buffer.kind in (*FIXED_KINDS, "state")}
    made |= {view.buffer for view in graph.inputs}
    # A last, nameless operator reads the graph's inputs and outputs, so that those are checked like any operand.
    ending = Node("", {"outputs": graph.outputs, "inputs": graph.inputs}, traits=("executor",))
    for node in (*graph.prelude, *graph.nodes, ending):
        _check_tensors(node, graph, made)
        made.update(view.buffer for view in node.written)
        _check_arguments(node)
        if not node.is_executor_only:
            _check_countable(node)

    _check_signature(graph)
    _check_settings(graph)


def _is_sound_buffer(buffer: Buffer) -> bool:
    if buffer.dtype not in SIZE_BYTES or not 0 <= buffer.elements <= MAX_ELEMENTS:
        return False
    return isfinite(buffer.elements * buffer.element_bytes) and buffer.element_bytes > 0


def _is_sound_view(view: View, graph: Graph) -> bool:
    """Say whether a view is well formed, and lies within its buffer."""
    if len(view.shape) != len(view.strides) or len(view.shape) > MAX_AXES:
        return False
    if min((view.offset, *view.shape, *view.strides)) < 0 or not 0 <= view.buffer < len(graph.buffers):
        return False
    if view.dtype not in SIZE_BYTES or prod(length or 1 for length in view.shape) > MAX_ELEMENTS:
        return False
    end_bytes = (view.offset + view.span) * SIZE_BYTES[view.dtype]
    buffer = graph.buffers[view.buffer]  # Views address a pre-quantized weight as if it had its full size.
    return not view.elements or end_bytes <= buffer.elements * SIZE_BYTES[buffer.dtype]


def _check_tensors(node: Node, graph: Graph, made: set[int]) -> None:
    """Check an operator's operands and results. `made` are the buffers that hold values by the time that it runs."""
    if any(name not in node.arguments for name in node.mutates):
        raise DamageError(f"{node.op} updates an argument that it does not have")
    for view in (*node.operands, *node.written):
        if not _is_sound_view(view, graph):
            raise DamageError(f"the tensor {view} is malformed")
    if any(view.buffer not in made for view in node.operands):
        raise DamageError(f"{node.op or 'the output'} reads a tensor that nothing has made")
    if any(view is not None and view.elements != view.distinct_elements for view in node.outputs):
        raise DamageError(f"the result of {node.op} overlaps itself")


def _check_arguments(node: Node) -> None:
    """Check the arguments against the operator's schema, if PyTorch knows the operator."""
    try:
        function = find_operator(node.op, node.overload)
    except (RuntimeError, AttributeError, UnicodeError) as error:  # PyTorch cannot parse or resolve the name.
        raise DamageError(describe(error)) from error
    if function is None:
        return
    for name, (schema_type, is_optional) in argument_types(function).items():
        if name not in node.arguments and not is_optional:
            raise DamageError(f"the {name} of {node.op} is missing")
        for item in _items_of(node.get(name)):
            if item is not None and not _has_schema_type(item, schema_type):
                raise DamageError(f"the {name} of {node.op} is malformed")


def _has_schema_type(item: Scalar, schema_type: str) -> bool:
    if isinstance(item, Symbol) and not _is_known_symbol(item):
        return False
    # PyTorch's kernels trust a number that is given in place of a type, and may crash on it.
    if _SYMBOL_TYPE.search(schema_type) and not isinstance(item, Symbol):
        return False
    if schema_type == "number":
        return True  # Either a tensor or a number will do.
    return isinstance(item, View) == ("Tensor" in schema_type)


def _is_known_symbol(symbol: Symbol) -> bool:
    try:
        decode_scalar(symbol)
    except (KeyError, ValueError):
        return False
    return True


def _check_countable(node: Node) -> None:
    """Check that the operator's cost rule can count its work.

    A schema says nothing of shapes, so running the rule is the only test that the operands fit together.
    """
    try:
        work_of(node)
    except NeuronscopeError:
        raise
    except _MALFORMED_OPERAND_ERRORS as error:
        raise DamageError(describe(error)) from error


def _check_signature(graph: Graph) -> None:
    """Check that the trees of a call's inputs and outputs match its tensors, and that its sizes are plausible."""
    inputs_match = _count_tensors(graph.input_tree) == len(graph.inputs)
    outputs_match = _count_tensors(graph.output_tree) == len(graph.outputs)
    counts = (graph.microbatches, graph.workload.batch, graph.workload.items)
    if not (inputs_match and outputs_match and all(0 < count < MAX_COUNT for count in counts)):
        raise DamageError("its inputs, outputs or sizes contradict one another")


def _count_tensors(tree: Tree) -> int:
    count = 0
    waiting = [tree]
    while waiting:
        branch = waiting.pop()
        if branch.keys and len(branch.keys) < len(branch.children):
            raise DamageError("one of its inputs or outputs has no name")
        if branch.kind == "tensor":
            count += 1
        waiting.extend(branch.children)
    return count


def _check_settings(graph: Graph) -> None:
    batched = [view for index, view in enumerate(graph.inputs) if index in graph.batched_inputs]
    formats = {graph.cache_format, *(buffer.stored_as for buffer in graph.buffers)}
    is_sound = (
        graph.workload.phase in PHASES
        and graph.narrowed_to in (None, *NARROW_FLOATS)
        and all(is_format(name) for name in formats if name is not None)
        and len(graph.batched_inputs) <= len(graph.inputs)
        and all(view.shape for view in batched)
    )
    if not is_sound:
        raise DamageError("its settings are malformed")
