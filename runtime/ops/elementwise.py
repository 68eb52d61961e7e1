"""Element-wise arithmetic, and tensors made from nothing."""

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.work import ElementPass, PassKind, Work, cost_rule


def _full_operands(node: Node) -> int:
    """Operands that vary along the result's rows. The others are one scalar for each row, which is cheaper."""
    axis = node.output.innermost_axis
    if axis is None:
        return 1
    from_end = axis - len(node.output.shape)
    return sum(len(view.shape) >= -from_end and view.strides[from_end] != 0 for view in node.operands)


def _one_pass(node: Node, alone: PassKind, together: PassKind, flops_each: int = 1) -> Work:
    kind = together if _full_operands(node) > 1 else alone
    dtypes = {view.dtype for view in (*node.operands, node.output) if view.shape}
    dtype = dtypes.pop() if len(dtypes) == 1 else "fp32"  # The engines' fast modes need one 16-bit type throughout.
    return Work((ElementPass(kind, node.output.elements, dtype, flops_each),))


@cost_rule(
    "relu gelu silu mish elu celu selu leaky_relu softplus hardtanh hardswish hardsigmoid hardshrink softshrink "
    "threshold log_sigmoid_forward _prelu_kernel rrelu_with_noise"
)
def function_work(node: Node) -> Work:
    """Also the rule for every other operator that PyTorch tags as pointwise."""
    return _one_pass(node, "function", "combine")


@cost_rule("add sub rsub mul neg")
def arithmetic_work(node: Node) -> Work:
    return _one_pass(node, "scale", "add", 1 if node.get("alpha", 1) == 1 else 2)


@cost_rule(
    "div floor_divide remainder fmod eq ne lt le gt ge maximum minimum clamp clamp_min clamp_max where masked_fill "
    "logical_and logical_or logical_not logical_xor bitwise_and bitwise_or bitwise_not bitwise_xor "
    "isnan isinf isfinite tril triu complex polar"
)
def selection_work(node: Node) -> Work:
    return _one_pass(node, "scale", "combine")


@cost_rule("addcmul addcdiv lerp linalg_cross affine_grid_generator")
def three_operand_work(node: Node) -> Work:
    return Work(_one_pass(node, "scale", "add").steps * 2)


@cost_rule("glu")
def gated_work(node: Node) -> Work:
    elements, dtype = node.output.elements, node.output.dtype
    return Work((ElementPass("function", elements, dtype), ElementPass("add", elements, dtype)))


@cost_rule("native_dropout fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask")
def masking_work(node: Node) -> Work:
    return _one_pass(node, "scale", "combine", 2)


@cost_rule("zeros ones full scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full fill zero eye")
def fill_work(node: Node) -> Work:
    return Work((ElementPass("fill", node.output.elements, node.output.dtype),), reads={"self": 0})


@cost_rule("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
def allocation_work(node: Node) -> Work:
    return Work(reads={"self": 0}, written=0)


@cost_rule(
    "arange linspace logspace rand randn randint rand_like randn_like randint_like uniform normal random exponential "
    "hann_window hamming_window"
)
def generator_work(node: Node) -> Work:
    return Work((ElementPass("index", node.output.elements, node.output.dtype),), reads={"self": 0})


@cost_rule("bernoulli one_hot")
def indicator_work(node: Node) -> Work:
    elements, dtype = node.output.elements, node.output.dtype
    return Work((ElementPass("index", elements, dtype), ElementPass("scale", elements, dtype)))
