"""Publish this process's snapshot a few times a second, from a thread that the model never waits for."""

import atexit
import logging
import os
import threading
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import cast
from weakref import WeakKeyDictionary

import psutil
from filelock import FileLock

from neuronscope.profiler.live.claims import claim_cores
from neuronscope.profiler.live.ledger import Ledger, Period
from neuronscope.profiler.live.published_program import Placement, Publishable, PublishedProgram, details_of
from neuronscope.profiler.live.stand_ins import StandIns
from neuronscope.traces.errors import FileError
from neuronscope.traces.live.snapshots import (
    Claim,
    Machine,
    ProgramState,
    Snapshot,
    live_folder,
    read_snapshots,
    snapshot_path,
    write_snapshot,
)

PERIOD_S = 0.4
FIRST_MODEL_ID = 10_001
# Listing a program's operators takes tens of milliseconds, and a generation loop makes a program at each step.
PROGRAMS_LISTED_AT_ONCE = 4
LISTING_SHARE_OF_TIME = 0.004
_REACHED_THE_DEVICE = ("completed", "completed_with_num_err")

_logger = logging.getLogger(__name__)


class Publisher:
    """Counts the calls of this process, and starts to publish them at the first."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self._lock = threading.Lock()
        self._process = psutil.Process()
        self._entries: dict[int, PublishedProgram] = {}
        """The key is the `id` of the emulated program."""
        self._model_ids: dict[object, int] = {}
        self._placements: WeakKeyDictionary[Publishable, Placement] = WeakKeyDictionary()
        self._next_ids = count(FIRST_MODEL_ID)
        self._claims: dict[Machine, Claim] = {}
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._logged_failures: set[Hashable] = set()
        self._started_s = time.monotonic()
        self._listing_s = 0.0
        self._listed_programs = 0

    def note(self, program: Publishable, model: object, outcome: str) -> None:
        """Count one call. `model` is equal for programs that share their weights."""
        entry = self._entries.get(id(program))
        if entry is None or entry.emulated() is not program:  # A new program may have a dead one's `id`.
            entry = self._add(program, model)
        self.ledger.add(entry, outcome, entry.figures.latency_s if outcome in _REACHED_THE_DEVICE else None)
        if self._thread is None:
            self._start()

    def place(self, program: Publishable, placement: Placement) -> None:
        """Choose a program's cores, before its first call."""
        self._placements[program] = placement

    def stop(self) -> None:
        """End the thread, which removes the snapshot."""
        self._stopping.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(2)

    def _add(self, program: Publishable, model: object) -> PublishedProgram:
        with self._lock:
            if model not in self._model_ids:
                self._model_ids[model] = next(self._next_ids)
            entry = PublishedProgram(program, self._model_ids[model], self._placements.get(program))
            self._entries[id(program)] = entry
        return entry

    def _start(self) -> None:
        with self._lock:
            if self._thread is not None:
                return
            self._thread = threading.Thread(target=self._publish_until_stopped, name="neuronscope-live", daemon=True)
            try:
                self._thread.start()
            except RuntimeError as error:  # No thread can start while the interpreter exits, which is harmless.
                _logger.info("neuronscope cannot start the thread that publishes live figures: %s", error)

    def _publish_until_stopped(self) -> None:
        folder = None
        while True:
            with self._logging_failures():
                folder = live_folder()
                self._publish(folder)
            if self._stopping.wait(PERIOD_S):
                break
        if folder is not None:
            with self._logging_failures():
                snapshot_path(folder, os.getpid()).unlink(missing_ok=True)

    @contextmanager
    def _logging_failures(self) -> Iterator[None]:
        """Log each distinct failure once, and go on: the model must not be stopped, and the next try may succeed."""
        try:
            yield
        except (FileError, OSError) as error:  # The folder is unusable, or the lock timed out, which is an OSError.
            if self._is_new_failure(str(error)):
                _logger.warning("neuronscope cannot publish live figures, and will keep trying: %s", error)
        except Exception as error:
            # A bug is identified by where it was raised, since its message may hold values that change.
            places = tuple((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
            if self._is_new_failure(places):
                _logger.exception("neuronscope cannot publish live figures, because of a bug of its own.")

    def _is_new_failure(self, failure: Hashable) -> bool:
        is_new = failure not in self._logged_failures
        self._logged_failures.add(failure)
        return is_new

    def _publish(self, folder: Path) -> None:
        recent, clock_s, outcomes = self.ledger.close_period()
        known = self._known_entries(recent)
        entries = _entries_to_show(known, recent)
        stand_ins = StandIns(known)
        busiest_first = sorted(entries, key=lambda entry: -recent.calls[entry] * entry.figures.device_s)
        # The time for listing goes first to programs that no other can stand in for.
        for entry in busiest_first:
            if stand_ins.nearest(entry) is None and self._add_details(entry):
                stand_ins.add(entry)
        for entry in busiest_first:
            self._add_details(entry)

        def snapshot() -> Snapshot:
            states = tuple(self._state(entry, recent.calls[entry], stand_ins) for entry in entries)
            return self._snapshot(states, recent, clock_s, outcomes)

        short_of_cores = [entry for entry in entries if not self._has_cores_for(entry)]
        if not short_of_cores:
            write_snapshot(folder, snapshot())
            return
        # Other processes see a claim only once it is in a snapshot, so the lock is held until that is written.
        with FileLock(folder / "cores.lock", timeout=1, mode=0o600):
            self._claim_cores_for(short_of_cores, folder)
            write_snapshot(folder, snapshot())

    def _known_entries(self, recent: Period) -> list[PublishedProgram]:
        """Return the programs that are alive or had a recent call, in their models' order."""
        with self._lock:
            self._entries = {key: entry for key, entry in self._entries.items() if entry.emulated()}
            known = dict.fromkeys([*self._entries.values(), *cast(Counter[PublishedProgram], recent.calls)])
        return sorted(known, key=lambda entry: entry.model_id)

    def _add_details(self, entry: PublishedProgram) -> bool:
        """List a program's operators, unless that is done or listing has taken too much time. Say whether it did."""
        emulated = entry.emulated()
        if entry.details is not None or emulated is None:
            return False
        allowed_s = LISTING_SHARE_OF_TIME * (time.monotonic() - self._started_s)
        if self._listed_programs >= PROGRAMS_LISTED_AT_ONCE and self._listing_s >= allowed_s:
            return False
        started_s = time.thread_time()
        entry.details = details_of(emulated.trace)
        self._listed_programs += 1
        self._listing_s += time.thread_time() - started_s
        return True

    def _has_cores_for(self, entry: PublishedProgram) -> bool:
        claim = self._claims.get(entry.machine)
        return claim is not None and len(claim.cores) >= entry.core_count

    def _claim_cores_for(self, entries: list[PublishedProgram], folder: Path) -> None:
        others = [claim for other in read_snapshots(folder) if other.pid != os.getpid() for claim in other.claims]
        # A process has one claim on each kind of machine, so the largest comes last and replaces the others.
        for entry in sorted(entries, key=lambda entry: entry.core_count):
            self._claims[entry.machine] = claim_cores(entry.machine, entry.core_count, others)

    def _snapshot(
        self, programs: tuple[ProgramState, ...], recent: Period, clock_s: float, outcomes: dict[str, int]
    ) -> Snapshot:
        return Snapshot(
            pid=os.getpid(),
            started_s=self._process.create_time(),
            tag=os.environ.get("NEURON_PROCESS_TAG", "")[:255] or str(os.getpid()),
            claims=tuple(self._claims.values()),
            clock_s=clock_s,
            outcomes=outcomes,
            recent_s=recent.clock_s,
            recent_outcomes=dict(recent.outcomes),
            programs=programs,
        )

    def _state(self, entry: PublishedProgram, recent_calls: int, stand_ins: StandIns) -> ProgramState:
        claim = list(self._claims).index(entry.machine)
        return stand_ins.filled_in(entry, entry.state(claim, self._cores_of(entry), recent_calls))

    def _cores_of(self, entry: PublishedProgram) -> tuple[int, ...]:
        """Models go to the process's cores in turn, as on the real runtime."""
        owned = self._claims[entry.machine].cores
        if entry.placement:
            return tuple(owned[position] for position in entry.placement.cores)
        places = len(owned) // entry.core_count
        first = (entry.model_id - FIRST_MODEL_ID) % places * entry.core_count
        return owned[first : first + entry.core_count]


def _entries_to_show(known: list[PublishedProgram], recent: Period) -> list[PublishedProgram]:
    """Return the programs with recent calls, and each model's largest, which stands for its memory."""
    by_size = sorted(known, key=lambda entry: sum(entry.figures.memory_bytes.values()))
    largest = {entry.model_id: entry for entry in by_size}
    return [entry for entry in known if recent.calls[entry] or largest[entry.model_id] is entry]


_current = Publisher()


def publisher() -> Publisher:
    """Return this process's publisher. A forked child has a new one."""
    return _current


def _start_afresh() -> None:
    global _current
    _current = Publisher()


atexit.register(lambda: _current.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
