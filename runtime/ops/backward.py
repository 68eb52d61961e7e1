"""The work of a backward operator, which follows from the work of its forward operator."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.registry import operator_of
from neuronscope.runtime.ops.work import UNMODELLED, ElementPass, Matmul, Pairing, PassKind, Step, Work

_LAYER_INPUTS = frozenset(("input", "data", "input1", "x1", "vec1"))
"""These are the names that operators with several matmuls give to the left factor of their first one."""


def backward_work(node: Node, forward: Work) -> Work:
    """Count a backward node, given the work of the forward node that it differentiates."""
    assert node.gradient is not None
    source = node.gradient.forward
    if not forward.modelled or source.declared:
        return UNMODELLED
    entry = operator_of(source)
    wanted = {source.operand_names[position] for position in node.gradient.wanted}
    matmuls = [step for step in forward.steps if isinstance(step, Matmul)]
    passes = [step for step in forward.steps if isinstance(step, ElementPass)]

    if entry.family == "attention":
        return _attention_work(forward, matmuls, passes, wanted)
    if matmuls and forward.pairing:
        if wanted <= {*forward.pairing.left, *forward.pairing.right}:
            return _factor_work(node, forward, matmuls, wanted)
        # What is wanted is the gradient of a bias, which is a sum over the rows.
        return Work((ElementPass("reduce", source.output.elements, source.output.dtype),))
    if matmuls:
        return _compound_layer_work(forward, matmuls, passes, wanted)
    if forward.gathered:
        return _lookup_work(node, source)
    if entry.has_elementwise_gradient:
        return _elementwise_work(node, source, passes)
    if _reads_forward_values(node) and any(step.flops for step in passes):
        return _normalization_work(forward, passes, node.output.dtype)
    kind: PassKind = "scale" if forward.flops else "copy"
    return Work(tuple(ElementPass(kind, view.elements, node.output.dtype) for view in node.written))


def _reads_forward_values(node: Node) -> bool:
    return bool(node["saved"] or node.get("result"))


def _left_gradient(matmul: Matmul) -> Matmul:
    """The gradient of the left factor is the result's gradient times the transposed right factor."""
    return replace(matmul, inner=matmul.columns, columns=matmul.inner)


def _right_gradient(matmul: Matmul) -> Matmul:
    """The gradient of the right factor is the transposed left factor times the result's gradient."""
    return replace(matmul, rows=matmul.inner, inner=matmul.rows)


def _factor_work(node: Node, forward: Work, matmuls: list[Matmul], wanted: set[str]) -> Work:
    """Count the gradient of one or both factors of a matmul or a convolution."""
    assert forward.pairing is not None
    reads: dict[str, int] = {}
    if wanted <= set(forward.pairing.left):
        steps = [*map(_left_gradient, matmuls)]
        # If the forward pass read only a part of the right factor, such as some experts, so does this.
        partly_read = [forward.reads[name] for name in forward.pairing.right if name in forward.reads]
        if partly_read:
            reads["saved"] = partly_read[0]
    elif wanted <= set(forward.pairing.right):
        steps = [*map(_right_gradient, matmuls)]
    else:
        steps = [*map(_left_gradient, matmuls), *map(_right_gradient, matmuls)]
    count = forward.pairing.count
    pairing = Pairing(("grad",), ("saved",), count, node.output.elements // max(count, 1))
    return Work(tuple(steps), "anchor", reads=reads, pairing=pairing)


def _compound_layer_work(forward: Work, matmuls: list[Matmul], passes: list[ElementPass], wanted: set[str]) -> Work:
    """Count a layer of several matmuls, such as a recurrent one. Its first matmul is the one with its input."""
    with_left_gradient = matmuls if wanted & _LAYER_INPUTS else matmuls[1:]
    steps: tuple[Step, ...] = (
        *map(_left_gradient, with_left_gradient),
        *map(_right_gradient, matmuls),
        *passes,
        *passes,
    )
    revisits = {"saved": max(forward.revisits.values())} if forward.revisits else {}
    return Work(steps, "alone", revisits=revisits)


def _lookup_work(node: Node, source: Node) -> Work:
    """Count adding each row of the gradient into a table of zeros."""
    dtype = node.output.dtype
    fills = [ElementPass("fill", view.elements, dtype) for view in node.written]
    return Work((*fills, ElementPass("add", source.output.elements, dtype)), "alone")


def _elementwise_work(node: Node, source: Node, passes: list[ElementPass]) -> Work:
    """Count the function's slope, one multiplication for each gradient, and a sum for each broadcast operand."""
    elements, dtype = source.output.elements, node.output.dtype
    slopes = [step for step in passes if step.kind == "function"] if node["saved"] else []
    kind: PassKind = "add" if _reads_forward_values(node) else "scale"
    multiplications = [ElementPass(kind, elements, dtype) for _ in node.written]
    sums = [ElementPass("reduce", elements, dtype) for view in node.written if view.elements < elements]
    return Work((*slopes, *multiplications, *sums))


def _normalization_work(forward: Work, passes: list[ElementPass], dtype: str) -> Work:
    """The gradient of a norm or a softmax needs its statistics again, and two sums."""
    row = passes[0].row
    elements = max(step.elements for step in passes)
    sums = ElementPass("add", elements, dtype, row=row), ElementPass("reduce", elements, dtype, row=row)
    return Work((*passes, *sums), reduced=forward.reduced)


def _attention_work(forward: Work, matmuls: list[Matmul], passes: list[ElementPass], wanted: set[str]) -> Work:
    """Flash attention stores no scores, so it computes them again. That is no part of the model's FLOPs."""
    scoring, mixing = matmuls
    softmax = passes[:-1]  # The last pass scales the result.
    steps: list[Step] = [replace(scoring, is_repeated=True)]
    steps += [step for step in softmax if step.kind != "reduce"]
    if "value" in wanted:
        steps.append(_right_gradient(mixing))
    if "query" in wanted or "key" in wanted:
        steps.append(_left_gradient(mixing))
        steps.append(replace(softmax[-1], kind="combine", flops_each=2))
    if "query" in wanted:
        steps.append(_left_gradient(scoring))
    if "key" in wanted:
        steps.append(_right_gradient(scoring))
    return Work(tuple(steps), "anchor", causal=forward.causal)
