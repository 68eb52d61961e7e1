"""Share out the time of a PyTorch profiler trace of a CPU among its operators."""

import re
from collections import defaultdict

from neuronscope.profiler.measured.kineto import Event, Frame, dotted_name, stack_frames
from neuronscope.profiler.measured.pytorch_rows import COLLECTIVE_NAME, RowCollector, Span

# These operators do no work themselves: views, allocations, and wrappers of other operators.
_DOES_NO_WORK = re.compile(
    r"aten\.(t|transpose|permute|view|view_as|_unsafe_view|reshape|_reshape_alias|expand|expand_as|as_strided|select|slice"
    r"|narrow|(un)?squeeze|(un)?flatten|split|split_with_sizes|chunk|unbind|detach|alias|to|contiguous|dropout|item"
    r"|linear|matmul|einsum|conv(_transpose)?\dd|(layer|batch|group|rms)_norm|_batch_norm_impl_index|(log_)?softmax|max_pool\dd"
    r"|scaled_dot_product_attention|lstm|clone|_to_copy|type_as|(new_)?(zeros|ones|full)(_like)?|stack"
    r"|_local_scalar_dense|(new_)?empty\w*|resize|resolve_\w+|lift_fresh|result_type|numpy_T)_?$|detach|autograd::|.*Backward\d*$"
)
MIN_OWN_SHARE = 0.1
"""An operator that spends less of its time outside those that it calls only dispatches them."""


def collect_cpu_rows(events: list[Event], collector: RowCollector) -> None:
    """Add a row for each operator that does work, with the spans that are its own.

    An operator that can be counted owns all its time. Any other owns what is left between the operators that it calls.
    """
    frames: list[Frame] = []
    callees_by_event_id: dict[int, list[Event]] = defaultdict(list)
    for frame, outer in stack_frames(events):
        if frame.operator is frame.event:
            frames.append(frame)
            callees_by_event_id[id(outer.operator)].append(frame.event)
    for frame in frames:
        _add_operator(frame, _own_times_us(frame, callees_by_event_id[id(frame.event)]), collector)


def _own_times_us(frame: Frame, callees: list[Event]) -> list[tuple[float, float]]:
    """Return the start and end of each stretch of an operator that lies outside its callees."""
    times_us = []
    start_us = frame.event.ts
    for callee in callees:
        if callee.ts > start_us:
            times_us.append((start_us, callee.ts))
        start_us = callee.ts + callee.dur
    if frame.end_us > start_us:
        times_us.append((start_us, frame.end_us))
    return times_us


def _add_operator(frame: Frame, own_times_us: list[tuple[float, float]], collector: RowCollector) -> None:
    event = frame.event
    op = dotted_name(event.name)
    only_dispatches = sum(end_us - start_us for start_us, end_us in own_times_us) < MIN_OWN_SHARE * event.dur
    if COLLECTIVE_NAME.search(op):
        row = collector.add_row(op, frame, limiter="link")
        lane = "link"
    elif frame.is_countable or not (only_dispatches or _DOES_NO_WORK.match(op)):
        row = collector.row_of_operator(frame)
        lane = "kernels"
        if not own_times_us:  # An empty span still gives the row its place in time.
            own_times_us = [(event.ts, event.ts)]
    else:
        return
    for start_us, end_us in own_times_us:
        collector.spans.append(Span(row, lane, start_us, end_us))
