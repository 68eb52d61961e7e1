"""Follow a model's own activation checkpointing, by numbering the calls of `torch.utils.checkpoint`."""

import threading
from itertools import count
from types import FrameType

from neuronscope.runtime.fences.pytorch import checkpoint_frame, has_checkpoint_policy
from neuronscope.traces.notes import Note

POLICY_NOTE = Note.warning(
    "the model's checkpoints have a context_fn, which is not followed. All their operators are recomputed, so the time "
    "may be too high and the memory too low."
)


class _Running(threading.local):
    frame: FrameType | None = None
    number: int | None = None


class CheckpointCalls:
    """Tells which checkpointed call an operator belongs to. A call that lies inside another is part of that one."""

    def __init__(self) -> None:
        self._running = _Running()
        self._numbers = count()
        self.with_policy: set[int] = set()
        """These calls let a function of the user's choose what to save."""

    def current(self) -> int | None:
        frame = checkpoint_frame()
        if frame is None:
            self._running.number = None
        elif frame is not self._running.frame:
            self._running.number = next(self._numbers)
            if has_checkpoint_policy(frame):
                self.with_policy.add(self._running.number)
        # Only identity tells two calls apart. The frame keeps its tensors alive, until the next operator outside it.
        self._running.frame = frame
        return self._running.number

    def notes_on(self, numbers: set[int | None]) -> list[Note]:
        return [POLICY_NOTE] if numbers & self.with_policy else []
