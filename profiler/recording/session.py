"""Collect the executions of a run into one trace."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from neuronscope.profiler.advice.job_trials import job_findings
from neuronscope.profiler.advice.trials import Advised
from neuronscope.profiler.recording.forms import forms_of
from neuronscope.traces.combine import combine
from neuronscope.traces.jobs import Loop
from neuronscope.traces.schema import Generation, Trace

_RETRACTED = -1


@dataclass(slots=True)
class LoopSpan:
    """Where a loop that generates lies among a session's executions. Only those of its own thread belong to it."""

    start: int
    prefill: int
    last_step: int


class Session:
    """The programs that a run has executed, and the order of their executions."""

    def __init__(self, *, advice: bool = True) -> None:
        self._advice = advice
        self._lock = threading.Lock()
        self._numbers: dict[Hashable, int] = {}
        self._programs: list[Advised] = []
        self._module_names: list[str | None] = []
        self._weight_bytes: dict[int, dict[Hashable, int]] = {}
        self._executions: list[int] = []
        """An execution that is taken back keeps its position here."""
        self._threads: list[int] = []
        self.loops: list[LoopSpan] = []
        self.changes = 0
        """This grows with every change, so that a reader can tell whether its trace is out of date."""
        self.before_record: Callable[[], None] = lambda: None
        """A compiled model calls this first, so that the plain code before it is recorded before it."""

    @property
    def executions(self) -> list[int]:
        """This lists the number of each execution's program."""
        return [number for number in self._executions if number != _RETRACTED]

    def record(self, key: Hashable, emulate: Callable[[], Advised], *, module: str | None = None) -> int:
        """Add one execution, and return its position. `module` names the model, if the program's name does not."""
        with self._lock:
            self._executions.append(self._number_of(key, emulate, module))
            self._threads.append(threading.get_ident())
            self.changes += 1
            return len(self._executions) - 1

    def rerecord(self, position: int, key: Hashable, emulate: Callable[[], Advised]) -> None:
        """Make an execution one of another program, unless it has been taken back."""
        with self._lock:
            if self._executions[position] != _RETRACTED:
                self._executions[position] = self._number_of(key, emulate, None)
                self.changes += 1

    def note_weights(self, position: int, weight_bytes: dict[Hashable, int]) -> None:
        """Take the sizes of an execution's weights by their addresses, which tell the ones that modules share."""
        with self._lock:
            self._weight_bytes.setdefault(self._executions[position], weight_bytes)

    def retract(self, position: int) -> None:
        with self._lock:
            self._executions[position] = _RETRACTED
            self.changes += 1

    def program_at(self, position: int) -> Advised:
        return self._programs[self._executions[position]]

    def _number_of(self, key: Hashable, emulate: Callable[[], Advised], module: str | None) -> int:
        """Timing is deterministic, so each distinct program is emulated once."""
        if key not in self._numbers:
            self._programs.append(emulate())
            self._module_names.append(module)
            self._numbers[key] = len(self._programs) - 1
        return self._numbers[key]

    def trace(self, command: str | None = None, *, advice: bool = True, generation: Generation | None = None) -> Trace:
        """Combine the executions into one trace. The program with the most time in all holds the findings."""
        with self._lock:
            executions = np.array(self._executions, dtype=int)
            kept = executions[executions != _RETRACTED]
            used, first_calls = np.unique(kept, return_index=True)
            used = used[np.argsort(first_calls)]
            positions = {number: position for position, number in enumerate(used.tolist())}
            programs = [self._programs[number] for number in used]
            weight_bytes = [self._weight_bytes.get(number, {}) for number in used]
            forms = forms_of(programs, [self._module_names[number] for number in used], weight_bytes)
            traces = [program.trace.with_program(form=form) for program, form in zip(programs, forms, strict=True)]
            trace = combine(traces, [positions[number] for number in kept.tolist()], command)
            trace = Trace(replace(trace.manifest, loops=self._loops(executions), generation=generation), trace.tables)
            if traces and advice and self._advice:
                return job_findings(trace, programs)
            return trace

    def _loops(self, executions: np.ndarray) -> tuple[Loop, ...]:
        """List each loop's calls. A loop that runs within a larger model's, as a draft's does, is part of that one."""
        is_kept = executions != _RETRACTED
        places = np.cumsum(is_kept) - 1
        threads = np.array(self._threads, dtype=np.uint64)

        def calls(first: int, last: int, thread: np.uint64) -> tuple[int, ...]:
            span = slice(first, last + 1)
            return tuple(places[span][is_kept[span] & (threads[span] == thread)].tolist())

        spans = [span for span in self.loops if is_kept[span.prefill]]
        spans.sort(key=lambda span: -self.program_at(span.prefill).program.parameters)
        loops = []
        taken: set[int] = set()
        for span in spans:
            thread = threads[span.prefill]
            loop = Loop(
                to_first_token=calls(span.start, span.prefill, thread),
                later=calls(span.prefill + 1, span.last_step, thread),
            )
            if loop.to_first_token[-1] not in taken:
                loops.append(loop)
                taken.update(loop.to_first_token, loop.later)
        return tuple(sorted(loops, key=lambda loop: loop.to_first_token))


active_sessions: list[Session] = []
