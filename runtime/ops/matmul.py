"""Matrix products in all their forms."""

from math import prod

from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops.work import ElementPass, Matmul, Pairing, Step, Work, cost_rule

FACTORS = {
    "aten.linear": ("input", "weight"),
    "aten.matmul": ("self", "other"),
    "aten.mm": ("self", "mat2"),
    "aten.bmm": ("self", "mat2"),
    "aten._int_mm": ("self", "mat2"),
    "aten._scaled_mm": ("self", "mat2"),
    "aten._grouped_mm": ("self", "mat2"),
    "aten.mv": ("self", "vec"),
    "aten.dot": ("self", "tensor"),
    "aten.vdot": ("self", "other"),
    "aten.addmm": ("mat1", "mat2"),
    "aten._addmm_activation": ("mat1", "mat2"),
    "aten.addmv": ("mat", "vec"),
    "aten.baddbmm": ("batch1", "batch2"),
    "aten.addbmm": ("batch1", "batch2"),
}
"""The names of each product's left and right arguments."""


def factors(node: Node) -> tuple[View, View]:
    """The left as [..., rows, inner] and the right as [..., inner, columns], or either as a vector."""
    left, right = (node[name] for name in FACTORS[node.op.removesuffix("_")])
    return left, right.permuted((1, 0)) if node.op == "aten.linear" and len(right.shape) == 2 else right


def addend_name(node: Node) -> str | None:
    name = "bias" if "self" in FACTORS[node.op.removesuffix("_")] or node.op == "aten.linear" else "self"
    return name if node.get(name) is not None and node.get("beta", 1) != 0 else None


def _distinct_matrices(view: View) -> int:
    return prod(length for length, stride in zip(view.shape[:-2], view.strides[:-2], strict=True) if stride)


@cost_rule(" ".join(op for op in FACTORS if op != "aten._grouped_mm"))
def matmul_work(node: Node) -> Work:
    left, right = factors(node)
    names = FACTORS[node.op.removesuffix("_")]
    rows, inner = (1, *left.shape)[-2:]
    columns = right.shape[-1] if len(right.shape) > 1 else 1
    results = node.output.elements * (left.shape[0] if node.op.startswith("aten.addbmm") else 1)
    count = results // max(rows * columns, 1)
    # Without a batch on one side, the batch on the other is only more rows or columns of one product.
    if len(right.shape) <= 2 or (_distinct_matrices(right) == 1 and len(left.shape) == 3):
        rows, count = rows * count, 1
    elif len(left.shape) <= 2:
        columns, count = columns * count, 1
    repeats = {
        name: count // max(_distinct_matrices(view), 1)
        for name, view in zip(names, (left, right), strict=True)
        if count > 1
    }
    steps: list[Step] = [Matmul(rows, inner, columns, left.dtype, count)]
    if addend := addend_name(node):
        is_full = node[addend].distinct_elements > columns
        steps.append(ElementPass("add" if is_full else "bias", node.output.elements, node.output.dtype))
    if node.op == "aten._addmm_activation":
        steps.append(ElementPass("function", results, node.output.dtype))
    ignored = {"self": 0} if "self" not in names and not addend else {}
    pairing = Pairing(names[:1], names[1:], count, rows * columns)
    return Work(tuple(steps), "anchor", reads=ignored, repeats=repeats, pairing=pairing)


@cost_rule("_grouped_mm")
def experts_work(node: Node) -> Work:
    """Rows spread evenly over as many experts as they can reach, and only those experts' weights are read."""
    left, right = factors(node)
    inner, columns = right.shape[-2:]
    if (len(left.shape), len(right.shape)) != (2, 3):
        product = Matmul(left.shape[-2], inner, columns, left.dtype, left.shape[0] if len(right.shape) == 3 else 1)
        return Work((product,), "anchor")
    rows = left.shape[0]
    active = max(min(right.shape[0], rows), 1)
    share, fuller = divmod(rows, active)
    loads = ((share + 1, fuller), (share, active - fuller))
    return Work(
        tuple(Matmul(load, inner, columns, left.dtype, count) for load, count in loads if count),
        "anchor",
        reads={"mat2": active * inner * columns},
        gathered={"mat2": inner * columns},
        pairing=Pairing(("self",), ("mat2",), active, share * columns),
    )


@cost_rule("addr")
def outer_product_work(node: Node) -> Work:
    (rows, columns), dtype = node.output.shape, node.output.dtype
    return Work((Matmul(rows, 1, columns, dtype), ElementPass("add", rows * columns, dtype)), "anchor")


@cost_rule("bilinear")
def bilinear_work(node: Node) -> Work:
    features, first, second = node["weight"].shape
    rows, dtype = node.output.elements // max(features, 1), node["weight"].dtype
    steps: list[Step] = [Matmul(rows, first, features * second, dtype), Matmul(1, second, features, dtype, rows)]
    if node.get("bias"):
        steps.append(ElementPass("bias", node.output.elements, node.output.dtype))
    return Work(tuple(steps), "anchor")


@cost_rule("linalg_solve_triangular")
def substitution_work(node: Node) -> Work:
    """Each result needs a multiply-add for half of a row, on average."""
    return Work((ElementPass("combine", node.output.elements, node.output.dtype, node["self"].shape[-1]),), "alone")


@cost_rule("_euclidean_dist")
def distance_work(node: Node) -> Work:
    left, output = node["x1"], node.output
    product = Matmul(output.shape[-2], left.shape[-1], output.shape[-1], left.dtype, prod(output.shape[:-2]))
    return Work(
        (
            product,
            ElementPass("scale", output.elements, output.dtype, 2),
            ElementPass("function", output.elements, output.dtype),
        ),
        "anchor",
    )
