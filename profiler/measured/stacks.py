"""Follow the threads of a PyTorch profiler trace, to find each event's operator, module, source line and pass."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from math import inf
from typing import NamedTuple

from msgspec import Struct

from neuronscope.profiler.measured.kineto import Event, dotted_name, links_of, role_of
from neuronscope.profiler.measured.signatures import signature_of

_BACKWARD_PREFIX = "autograd::engine::evaluate_function"
_BACKWARD_NODE = re.compile(r"\w+Backward\d*")
_PYTHON_FUNCTION = re.compile(r"(?!torch[/\\])(?P<file>[^<].*)\((?P<line>\d+)\): ")
_BACKSLASHES = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
"""PyTorch does not escape a Windows path, so JSON reads the start of `\\train.py` as a tab. This undoes it."""
_PASS_SCOPE = re.compile(
    r"\W*(model[ _.])?((?P<forward>forward|fwd)|(?P<backward>(loss[ _.])?(backward|bwd))|(?P<optimizer>optim(izer)?))"
    r"([ _.-]?(pass|step))?\W*",
    re.IGNORECASE,
)
"""A scope with such a name, as `## forward ##` is, marks a part of a training step and not a part of the model."""
COLLECTIVE_SCOPE = re.compile(r"(\w*ccl|gloo|mpi|ucc|neuron):(?=\w+( |$))")
"""Each backend of torch.distributed marks its collectives with a scope such as `nccl:all_reduce`."""


class Place(Struct, frozen=True, gc=False):
    """Where in the user's program some work lies."""

    path: tuple[str, ...] = ()
    """These scopes and modules lie around it, from the outermost."""
    source: str | None = None
    step_part: str | None = None


class Frame(Struct, gc=False):
    """An operator or a scope on a thread's stack."""

    event: Event
    end_us: float
    place: Place
    outer: "Frame | None" = None
    operator: Event | None = None
    """The frame's work belongs to the outermost operator that can be counted, or else to the innermost of all."""
    is_countable: bool = False
    """An operator can be counted if it has a signature, from which its FLOPs and bytes follow."""


class _Operator(NamedTuple):
    is_countable: bool
    is_backward: bool


@cache
def _operator_named(name: str) -> _Operator:
    is_backward = name.startswith(_BACKWARD_PREFIX) or _BACKWARD_NODE.fullmatch(name) is not None
    return _Operator(signature_of(dotted_name(name)) is not None, is_backward)


def _step_part_of_scope(name: str) -> str | None:
    if name.startswith("Optimizer."):
        return "optimizer"
    match = _PASS_SCOPE.fullmatch(name)
    if match is None:
        return None
    return next(part for part in ("forward", "backward", "optimizer") if match[part])


@lru_cache(maxsize=2**16)
def _place_in_scope(outer: Place, category: str, name: str) -> Place:
    """Return the place within a scope, a module, or a function outside PyTorch."""
    if category == "user_annotation":
        if COLLECTIVE_SCOPE.match(name):
            return outer
        # A forward pass that is run again for its gradients stays a part of the backward pass.
        step_part = "backward" if outer.step_part == "backward" else _step_part_of_scope(name) or outer.step_part
        return Place((*outer.path, name), outer.source, step_part)
    if name.startswith("nn.Module: "):  # "nn.Module: Linear_3" adds "Linear.3".
        module = re.sub(r"_(\d+)$", r".\1", name.removeprefix("nn.Module: "))
        return Place((*outer.path, module), outer.source, outer.step_part)
    function = _PYTHON_FUNCTION.match(name.translate(_BACKSLASHES))
    if function is None:
        return outer
    return Place(outer.path, f"{function['file']}:{function['line']}", outer.step_part)


@lru_cache(maxsize=2**16)
def _backward_place(caller: Place, forward: Place) -> Place:
    """Put a backward operator in the scopes around `backward()`, and under those in its forward operator's module."""
    inherited = [name for name in forward.path if name not in caller.path and not _step_part_of_scope(name)]
    path = (*caller.path, *(name.removesuffix(".forward") for name in inherited))
    return Place(path, forward.source or caller.source, "backward")


class _Autograd:
    """The tie from each backward operator to its forward one, and to the thread that called `backward()`."""

    def __init__(self) -> None:
        self._forward_places: dict[int, Place] = {}
        self._calling_stack: list[Frame] = []

    def add_forward(self, frame: Frame, stack: list[Frame]) -> None:
        sequence = links_of(frame.event.args).sequence
        if sequence is not None:
            self._forward_places[sequence] = frame.place
            self._calling_stack = stack

    def backward_place(self, event: Event, own: Place) -> Place:
        """A device's backward pass runs on a thread of its own, which has none of the user's scopes."""
        caller = own
        if not own.path:
            open_frames = (frame for frame in reversed(self._calling_stack) if frame.end_us > event.ts)
            caller = next((frame.place for frame in open_frames), own)
        sequence = links_of(event.args).sequence
        forward = Place() if sequence is None else self._forward_places.get(sequence, Place())
        return _backward_place(caller, forward)


def stack_frames(host_events: list[Event]) -> Iterator[tuple[Event, Frame]]:
    """Yield each event with its own frame or, if it is a launch or an allocation, with the frame around it."""
    root = Frame(Event(), inf, Place())
    stacks_by_thread: dict[object, list[Frame]] = defaultdict(lambda: [root])
    autograd = _Autograd()
    for event in host_events:
        stack = stacks_by_thread[event.pid, event.tid]
        # Times are rounded, so neighbours may touch or overlap a little. The event's middle decides where it lies.
        start_us, duration_us = event.ts, event.dur
        middle_us = start_us + duration_us / 2
        outer = stack[-1]
        while outer.end_us < middle_us or (outer.end_us <= start_us and duration_us > 0):
            stack.pop()
            outer = stack[-1]

        role = role_of(event.cat)
        if role != "operator" and role != "scope":
            yield event, outer
            continue
        frame = Frame(event, start_us + duration_us, outer.place, outer, outer.operator, outer.is_countable)
        if role == "scope":
            frame.place = _place_in_scope(outer.place, event.cat, event.name)
        else:
            is_countable, is_backward = _operator_named(event.name)
            if not outer.is_countable:
                frame.operator = event
                frame.is_countable = is_countable
            if is_backward and not outer.event.name.startswith(_BACKWARD_PREFIX):
                frame.place = autograd.backward_place(event, outer.place)
            elif frame.place.step_part != "backward":
                autograd.add_forward(frame, stack)
        stack.append(frame)
        yield event, frame
