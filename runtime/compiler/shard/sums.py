"""Find the sums over a cut axis, and the operators through which ranks can pass their partial sums."""

from typing import NamedTuple

from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.linear import is_addition, is_cast
from neuronscope.runtime.ops.matmul import addend_name
from neuronscope.traces.settings.dtypes import FLOATS

MAX_PATH = 12
"""Paths are followed for this many nodes. An adapter with dropout and casts needs 7."""
MAX_ADAPTER_SHARE = 1 / 16
"""An adapter's rank is at most this share of its input's width."""
MAX_STREAMS = 256
"""More layers that each read some rows of one tensor are a loop's steps, which would each need an all-reduce."""


class SumOfProducts(NamedTuple):
    """Layers that multiply the same input and whose results are added, such as a layer and its low-rank adapter."""

    products: list[int]
    links: list[int]
    """These are the positions, in order, of the linear operators between the products and their total."""


def first_factor(node: Node) -> View:
    """Return the operand whose last axis a layer or a reduction sums."""
    entry = operator_of(node)
    view: View = node[entry.factors[0] if entry.takes_weight else "self"]
    return view


def is_plain_layer(flow: Flow, position: int) -> bool:
    """Whether a node multiplies by a weight, without scaling the product or its addend."""
    node = flow.nodes[position]
    return flow.weight_of(node) is not None and node.get("alpha", 1) == 1 and node.get("beta", 1) == 1


def path_to_sum(flow: Flow, position: int, view: View) -> list[int] | None:
    """Return the nodes from a reader of `view` to one that sums its last axis, if all between are element-wise."""
    path: list[int] = []
    link: int | None = position
    while link is not None and link not in flow.rewritten and len(path) < MAX_PATH:
        node = flow.nodes[link]
        path.append(link)
        if is_plain_layer(flow, link) or _reduces_last_axis(node):
            summed = first_factor(node)
            return path if summed.buffer == view.buffer and summed.shape[-1] == view.shape[-1] else None
        if not node.written or node.mutates or node.output.shape != view.shape:
            return None
        view = node.output
        link = flow.only_consumer(view.buffer)
    return None


def is_some_rows(flow: Flow, view: View) -> bool:
    """Whether a view takes whole rows of its buffer but not all of them, as one stream of joint attention does."""
    has_whole_rows = view.strides[-2:] == (view.shape[-1], 1) if len(view.shape) > 1 else False
    return has_whole_rows and view.elements < flow.buffers[view.buffer].elements


def _reduces_last_axis(node: Node) -> bool:
    if operator_of(node).reduces_by is None or node.get("ord", 2) <= 0:  # Such a norm is no norm of the parts' norms.
        return False
    return node.get("dim") in ((-1,), (len(node["self"].shape) - 1,)) and node.output.dtype in FLOATS


def sum_of_products(flow: Flow, position: int) -> SumOfProducts | None:
    """Return the sum that the layer at `position` is part of, or None if its input has a use that needs it whole.

    An adapter whose result cannot join the layer's partial sums is left out, and adds up its own narrow ones.
    """
    left = first_factor(flow.nodes[position])
    if len(flow.readers[left.buffer]) > MAX_STREAMS and is_some_rows(flow, left):
        return None
    products = [position]
    for user in sorted(flow.readers[left.buffer] - {position}):
        if user < position and user in flow.writers[left.buffer]:  # An activation function that works in place.
            continue
        view = next(view for view in flow.nodes[user].operands if view.buffer == left.buffer)
        path = path_to_sum(flow, user, view)
        if path is None or not is_plain_layer(flow, path[-1]) or view.shape[-1] != left.shape[-1]:
            return None
        if view.offset != left.offset and is_some_rows(flow, view):
            continue  # That layer multiplies other tokens, and adds up its own partial sums.
        if path[-1] not in products:
            products.append(path[-1])
    if len(products) == 1:
        return _with_sibling(flow, position)
    links = _links(flow, products)
    if links is not None:
        return SumOfProducts(products, links)
    if all(is_adapter(flow, other) for other in products[1:]):
        return SumOfProducts([position], [])
    return None


def _with_sibling(flow: Flow, position: int) -> SumOfProducts:
    """Join a layer with one that reads other rows of the same weight, so that their sum needs one all-reduce."""
    alone = SumOfProducts([position], [])
    weight = flow.weight_of(flow.nodes[position])
    if weight is None or weight.elements == flow.buffers[weight.buffer].elements:
        return alone
    products = sorted(flow.readers[weight.buffer])
    if len(products) == 1 or not all(is_plain_layer(flow, at) and at not in flow.rewritten for at in products):
        return alone
    if len({flow.weight_of(flow.nodes[at]) for at in products}) < len(products):  # One layer is called repeatedly.
        return alone
    links = _links(flow, products)
    return alone if links is None else SumOfProducts([position, *(at for at in products if at != position)], links)


def is_adapter(flow: Flow, position: int) -> bool:
    """Whether a layer is the first of a low-rank pair: it is narrow, and only another layer reads its result."""
    node = flow.nodes[position]
    consumer = flow.only_consumer(node.output.buffer)
    is_narrow = node.output.elements <= MAX_ADAPTER_SHARE * first_factor(node).elements
    return is_narrow and consumer is not None and is_plain_layer(flow, consumer)


def _links(flow: Flow, products: list[int]) -> list[int] | None:
    """Return the linear operators up to the first one that all the products reach, or None if there is none."""
    paths = [_linear_path(flow, product) for product in products]
    common = set(paths[0]).intersection(*paths[1:])
    if not common:
        return None
    total = min(common)
    while True:  # A cast back to the model's type halves what the ranks exchange.
        following = _linear_consumer(flow, total)
        if following is None or not is_cast(flow.nodes[following]):
            break
        total = following
    links = sorted({link for path in paths for link in path if link <= total} | {total})
    partial_buffers = {flow.nodes[at].output.buffer for at in (*products, *links)}
    for link in links:
        node = flow.nodes[link]
        partial_operands = sum(view.buffer in partial_buffers for view in node.operands)
        if partial_operands != (2 if is_addition(node) else 1):
            return None
    # A bias is added once, to the total. That is the same only if nothing scales or moves it on the way.
    for product, path in zip(products, paths, strict=True):
        if addend_name(flow.nodes[product]):
            on_the_way = [link for link in path if link <= total]
            if not _only_adds_and_casts(flow, flow.nodes[product].output, on_the_way):
                return None
    return links


def _only_adds_and_casts(flow: Flow, view: View, path: list[int]) -> bool:
    for link in path:
        node = flow.nodes[link]
        if not (is_addition(node) or is_cast(node)) or view not in node.operands:
            return False
        view = node.output
    return True


def _linear_path(flow: Flow, position: int) -> list[int]:
    path: list[int] = []
    link = _linear_consumer(flow, position)
    while link is not None and len(path) < MAX_PATH:
        path.append(link)
        link = _linear_consumer(flow, link)
    return path


def _linear_consumer(flow: Flow, position: int) -> int | None:
    """Like `linear_reader`, but also accept an addition, or a layer without a bias."""
    view = flow.nodes[position].output
    reader = _only_reader(flow, view)
    if reader is None:
        return None
    node = flow.nodes[reader]
    is_layer = is_plain_layer(flow, reader) and not addend_name(node) and first_factor(node).buffer == view.buffer
    return reader if is_layer or is_addition(node) else linear_reader(flow, view)


def linear_reader(flow: Flow, view: View) -> int | None:
    """Return the position of a view's only reader, if that can be applied to partial sums."""
    position = _only_reader(flow, view)
    if position is None:
        return None
    node = flow.nodes[position]
    if not operator_of(node).is_linear_in_self:
        return None
    uses = [operand for operand in node.operands if operand.buffer == view.buffer]
    return position if uses == [node["self"]] and node.output.dtype in FLOATS else None


def _only_reader(flow: Flow, view: View) -> int | None:
    if len(flow.readers[view.buffer]) != 1 or view.buffer in flow.whole or len(flow.writers[view.buffer]) > 1:
        return None
    (position,) = flow.readers[view.buffer]
    return None if position in flow.rewritten or flow.nodes[position].mutates else position
