"""The cost of a backward operator follows from that of its forward operator."""

from collections.abc import Collection

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.attention import ATTENTION_OPS
from neuronscope.runtime.ops.work import ElementPass, Matmul, Pairing, PassKind, Step, Work, cost_rule


def backward_work(node: Node, forward: Work) -> Work:
    assert node.gradient is not None
    source, results = node.gradient.forward, node.written
    names = {source.operand_names[position] for position in node.gradient.wanted}
    products = [step for step in forward.steps if isinstance(step, Matmul)]
    sweeps = [step for step in forward.steps if isinstance(step, ElementPass)]
    if not forward.modelled or source.declared:
        return Work(role="alone", modelled=False)
    if source.op in ATTENTION_OPS:
        return attention_backward_work(forward, names)
    if forward.pairing and products:
        if names <= {*forward.pairing.left, *forward.pairing.right}:
            return _product_work(node, forward, products, names)
        return Work((ElementPass("reduce", source.output.elements, source.output.dtype),))  # A bias.
    if products:  # A recurrent layer, say. Its first product is the one with its input.
        lefts = products if names & {"input", "data", "input1", "x1", "vec1"} else products[1:]
        steps: tuple[Step, ...] = (*map(for_left, lefts), *map(for_right, products), *sweeps, *sweeps)
        return Work(steps, "alone", revisits={"saved": max(forward.revisits.values())} if forward.revisits else {})
    elements, dtype = source.output.elements, results[0].dtype
    if forward.gathered:  # Each row is added into a table of zeros.
        return Work(
            (*(ElementPass("fill", view.elements, dtype) for view in results), ElementPass("add", elements, dtype)),
            "alone",
        )
    has_operands = bool(node["saved"] or node.get("result"))
    if "pointwise" in source.traits or source.op == "aten.native_dropout":
        slope = [step for step in sweeps if step.kind == "function" and node["saved"]]
        each = [ElementPass("add" if has_operands else "scale", elements, dtype)] * len(results)
        return Work(
            (*slope, *each, *(ElementPass("reduce", elements, dtype) for view in results if view.elements < elements))
        )
    if has_operands and any(step.flops for step in sweeps):  # A norm or a softmax needs its statistics, and two sums.
        row, largest = sweeps[0].row, max(step.elements for step in sweeps)
        more = [ElementPass("add", largest, dtype, row=row), ElementPass("reduce", largest, dtype, row=row)]
        return Work((*sweeps, *more), reduced=forward.reduced)
    return Work(tuple(ElementPass("scale" if forward.flops else "copy", view.elements, dtype) for view in results))


def for_left(product: Matmul) -> Matmul:
    """The gradient of the left factor is the result's times the right factor, transposed."""
    return replace(product, inner=product.columns, columns=product.inner)


def for_right(product: Matmul) -> Matmul:
    """That of the right factor adds up over the rows."""
    return replace(product, rows=product.inner, inner=product.rows)


def _product_work(node: Node, forward: Work, products: list[Matmul], names: set[str]) -> Work:
    assert forward.pairing is not None
    count, is_left = forward.pairing.count, names <= set(forward.pairing.left)
    sides = [for_left] if is_left else [for_right] if names <= set(forward.pairing.right) else [for_left, for_right]
    used = [forward.reads[name] for name in forward.pairing.right if is_left and name in forward.reads]
    pairing = Pairing(("grad",), ("saved",), count, node.output.elements // max(count, 1))
    reads = {"saved": used[0]} if used else {}
    return Work(tuple(side(product) for side in sides for product in products), "anchor", reads=reads, pairing=pairing)


def attention_backward_work(forward: Work, wanted: Collection[str]) -> Work:
    """Flash attention stores no scores, so it computes them again. That is no part of the model's FLOPs."""
    scores, mixing = (step for step in forward.steps if isinstance(step, Matmul))
    *softmax, _ = (step for step in forward.steps if isinstance(step, ElementPass))
    steps: list[Step] = [replace(scores, is_repeated=True), *(step for step in softmax if step.kind != "reduce")]
    steps += [for_right(mixing)] * ("value" in wanted)
    if "query" in wanted or "key" in wanted:
        steps += [for_left(mixing), replace(softmax[-1], kind="combine", flops_each=2)]
    steps += [for_left(scores)] * ("query" in wanted) + [for_right(scores)] * ("key" in wanted)
    return Work(tuple(steps), "anchor", causal=forward.causal)


@cost_rule("neuronscope.sgd neuronscope.momentum neuronscope.adamw")
def update_work(node: Node) -> Work:
    """A scaled sum for the weight and for each state. AdamW also squares, takes a root, divides and decays."""
    elements, dtype = node["self"].elements, node["self"].dtype
    kinds: list[PassKind] = ["function", "function", "combine", "scale"] if node.op.endswith("adamw") else []
    sums = [ElementPass("add", elements, dtype, 2)] * (1 + len(node.get("state", ())))
    return Work((*sums, *(ElementPass(kind, elements, dtype) for kind in kinds)), "alone")
