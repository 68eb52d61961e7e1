"""Follow the loops in which plain code generates, and mark them in the session."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from weakref import WeakKeyDictionary

import torch

from neuronscope.profiler.recording.session import LoopSpan, Session
from neuronscope.runtime.frontends.pytorch.token_passes import TokenPass, request_frame


@dataclass(slots=True)
class _Sequence:
    """The calls that a module has made on one batch of sequences."""

    span: LoopSpan
    mark_prefill: Callable[[], None] | None
    """The first step calls this, since only then is the call before it known to be a prefill."""


class LoopFollower(threading.local):
    """Joins each thread's passes over tokens into loops."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._sequences: WeakKeyDictionary[torch.nn.Module, _Sequence] = WeakKeyDictionary()
        self._request: FrameType | None = None
        self._request_start = 0

    def follow(self, position: int, token_pass: TokenPass | None, mark_prefill: Callable[[], None]) -> None:
        """Take the execution at `position`. All calls since `generate` began count toward the first token."""
        request = request_frame()
        if request is None or request is not self._request:
            self._request, self._request_start = request, position
        if token_pass is None:
            return
        sequence = self._sequences.get(token_pass.module)
        if token_pass.has_cache and not token_pass.is_step and sequence is not None and sequence.mark_prefill:
            sequence.mark_prefill()  # The call before read an earlier chunk of the same prompt.
            sequence.span.prefill = sequence.span.last_step = position
            sequence.mark_prefill = mark_prefill
        elif not token_pass.is_step:
            start = self._request_start
            if sequence is not None and sequence.mark_prefill is None:  # One request may hold several loops.
                start = max(start, sequence.span.last_step + 1)
            self._sequences[token_pass.module] = _Sequence(LoopSpan(start, position, position), mark_prefill)
        elif sequence is not None:
            sequence.span.last_step = position
            if sequence.mark_prefill is not None:
                sequence.mark_prefill()
                sequence.mark_prefill = None
                self._session.loops.append(sequence.span)
