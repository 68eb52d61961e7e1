"""Share out the time of a PyTorch profiler trace of a CPU among its operators."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from neuronscope.profiler.measured.collectives import COLLECTIVE_OPERATOR, is_host_collective
from neuronscope.profiler.measured.counting import recorded_tensors
from neuronscope.profiler.measured.kineto import Event, dotted_name
from neuronscope.profiler.measured.pytorch_rows import Facts, RowCollector, inputs_of
from neuronscope.profiler.measured.stacks import Frame

# These operators do no work themselves: views, allocations, and wrappers of other operators.
_DOES_NO_WORK = re.compile(
    r"aten\.(t|transpose|permute|view|view_as|_unsafe_view|reshape|_reshape_alias|expand|expand_as|as_strided|select|slice"
    r"|narrow|(un)?squeeze|(un)?flatten|split|split_with_sizes|chunk|unbind|detach|alias|to|contiguous|dropout|item"
    r"|linear|matmul|einsum|conv(_transpose)?\dd|(layer|batch|group|rms)_norm|_batch_norm_impl_index|(log_)?softmax|max_pool\dd"
    r"|scaled_dot_product_attention|lstm|clone|_to_copy|type_as|(new_)?(zeros|ones|full)(_like)?|stack"
    r"|_local_scalar_dense|(new_)?empty\w*|resize|resolve_\w+|lift_fresh|result_type|numpy_T)_?$|detach|autograd::|.*Backward\d*$"
)
_TAKES_LISTS = re.compile(r"aten(::|\.)(cat$|_foreach_)")
MIN_OWN_SHARE = 0.1
"""An operator that spends less of its time outside those that it calls only dispatches them."""


def collect_cpu_rows(frames: Iterable[tuple[Event, Frame]], collector: RowCollector, *, with_launches: bool) -> None:
    """Add a row for each operator that does work, with the spans that are its own.

    An operator that can be counted owns all its time. Any other owns what is left between the operators that it calls.
    With `with_launches`, a call of a device's runtime that lies outside every operator gets a row too.
    """
    owners: list[Frame] = []
    callees_by_event_id: dict[int, list[Event]] = defaultdict(list)
    list_dtypes: dict[int, str] = {}
    for event, frame in frames:
        operator = frame.operator
        if operator is event:
            owners.append(frame)
            if frame.outer and frame.outer.operator:
                callees_by_event_id[id(frame.outer.operator)].append(event)
        elif operator is None:
            if with_launches and event is not frame.event:
                row = collector.add_row(Facts(event.name, modelled=False), frame.place, event.ts)
                collector.add_span(row, event.ts, event.dur)
        elif _takes_lists(operator.name) and id(operator) not in list_dtypes:
            # The operators that it calls on the tensors of its list show their type.
            for tensor in recorded_tensors(inputs_of(event.args))[:1]:
                list_dtypes[id(operator)] = tensor.dtype
    for frame in owners:
        own_times_us = _own_times_us(frame, callees_by_event_id.get(id(frame.event), []))
        _add_operator(frame, own_times_us, list_dtypes.get(id(frame.event)), collector)


@cache
def _takes_lists(name: str) -> bool:
    return _TAKES_LISTS.match(name) is not None


def _own_times_us(frame: Frame, callees: list[Event]) -> list[tuple[float, float]]:
    """Return the start and the length of each stretch of an operator that lies outside its callees."""
    if not callees:
        return [(frame.event.ts, frame.event.dur)]
    times_us = []
    start_us = frame.event.ts
    for callee in callees:
        if callee.ts > start_us:
            times_us.append((start_us, callee.ts - start_us))
        start_us = callee.ts + callee.dur
    if frame.end_us > start_us:
        times_us.append((start_us, frame.end_us - start_us))
    return times_us


def _add_operator(
    frame: Frame, own_times_us: list[tuple[float, float]], list_dtype: str | None, collector: RowCollector
) -> None:
    event = frame.event
    op = dotted_name(event.name)
    if is_host_collective(event):  # Old traces record it as an operator. It has its row already.
        return
    only_dispatches = sum(length_us for _, length_us in own_times_us) < MIN_OWN_SHARE * event.dur
    if COLLECTIVE_OPERATOR.match(op):
        facts = Facts(op, modelled=True, limiter="link")
    elif frame.is_countable or not (only_dispatches or _DOES_NO_WORK.match(op)):
        facts = collector.count(event, is_countable=frame.is_countable, list_dtype=list_dtype)
        if not facts.is_counted and _takes_lists(op):
            facts = replace(
                facts, inferred_kind="copy" if op == "aten.cat" else "element-wise", inferred_bound="memory"
            )
    else:
        return
    row = collector.add_row(facts, frame.place, event.ts)
    for start_us, length_us in own_times_us or [(event.ts, 0)]:  # An empty span still gives the row its place in time.
        collector.add_span(row, start_us, length_us)
