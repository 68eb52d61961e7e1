"""Publish this process's snapshot a few times a second, from a thread that the model never waits for."""

import atexit
import os
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import psutil
from filelock import FileLock

from neuronscope.profiler.analysis.tables import ProgramTables, records_of
from neuronscope.profiler.live.claims import claim_cores
from neuronscope.profiler.live.ledger import Ledger
from neuronscope.runtime.compiler.program import Program
from neuronscope.traces.live.snapshots import (
    Claim,
    Machine,
    OperatorGroup,
    ProgramState,
    Snapshot,
    live_folder,
    read_snapshots,
    snapshot_path,
    write_snapshot,
)
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import NS_PER_S

PERIOD_S = 0.4
MAX_PROGRAMS = 32
TOP_OPERATORS = 24
# Listing a program's operators takes tens of milliseconds, and a generation loop makes a program at each step.
PROGRAMS_LISTED_AT_ONCE = 4
LISTING_SHARE_OF_TIME = 0.004


class Published(Protocol):
    """The publisher needs only this of an emulated program."""

    program: Program
    trace: Trace


@dataclass(eq=False, slots=True)
class _Entry:
    program: weakref.ref[Published]
    machine: Machine
    cores: int
    fields: dict[str, Any]
    used_s: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)


class Publisher:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self._lock, self._process = threading.Lock(), psutil.Process()
        self._entries: dict[int, _Entry] = {}
        self._model_ids: dict[object, int] = {}
        self._next_ids = count(10_001)
        self._claims: dict[Machine, Claim] = {}
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._started_s, self._listing_s, self._listed = time.monotonic(), 0.0, 0

    def note(self, program: Published, model: object, outcome: str) -> None:
        """Count one call. `model` is equal for programs that share their weights."""
        entry = self._entries.get(id(program))
        if entry is None or entry.program() is not program:
            entry = self._add(program, model)
        entry.used_s = time.monotonic()
        self.ledger.add(entry, outcome, entry.fields["latency_s"] if outcome in _REACHED_THE_DEVICE else None)
        if self._thread is None:
            self._start()

    def _add(self, program: Published, model: object) -> _Entry:
        (record,), device, options = program.trace.manifest.programs, program.program.device, program.program.options
        generation = (device.generation or "") + "d" * (device.lnc > 1)
        machine = Machine(
            device.name, device.chip, generation, device.lnc, device.cores, device.cores_per_chip, device.memory_bytes
        )
        fields: dict[str, Any] = {
            "name": record.name,
            "latency_s": record.latency_ns / NS_PER_S,
            "device_s": record.device_ns / NS_PER_S,
            "model_flops": record.model_flops,
            "core_share": min((record.queued_ns or record.device_ns / record.stages) / max(record.device_ns, 1), 1)
            / record.replicas,
            "weight_bytes": record.weight_bytes,
            "memory_bytes": {
                "weights": min(
                    program.program.weight_bytes // (record.ranks * record.stages), program.program.peak_memory_bytes
                )
            },
        }
        fields["memory_bytes"]["tensors"] = program.program.peak_memory_bytes - fields["memory_bytes"]["weights"]
        with self._lock:
            fields["model_id"] = self._model_ids[model] = self._model_ids.get(model) or next(self._next_ids)
            entry = self._entries[id(program)] = _Entry(
                weakref.ref(program), machine, options.cores, fields, time.monotonic()
            )
            if len(self._entries) > MAX_PROGRAMS:
                del self._entries[min(self._entries, key=lambda key: self._entries[key].used_s)]
        return entry

    def _start(self) -> None:
        with self._lock, suppress(RuntimeError):  # No thread can start while the interpreter exits.
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._publish_until_stopped, name="neuronscope-live", daemon=True
                )
                self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(2)

    def _publish_until_stopped(self) -> None:
        folder = None
        while True:
            with suppress(Exception):  # Whatever keeps it from publishing, the model goes on, and it tries again.
                folder = live_folder()
                self._publish(folder)
            if self._stopping.wait(PERIOD_S):
                break
        if folder is not None:
            with suppress(OSError):
                snapshot_path(folder, os.getpid()).unlink()

    def _publish(self, folder: Path) -> None:
        recent, clock_s, outcomes = self.ledger.close_period()
        with self._lock:
            self._entries = {
                key: entry for key, entry in self._entries.items() if entry.program() or recent.calls[entry]
            }
            entries = sorted(self._entries.values(), key=lambda entry: entry.fields["model_id"])
        for entry in sorted(entries, key=lambda entry: -recent.calls[entry] * entry.fields["device_s"]):
            self._list_operators(entry)

        def snapshot() -> Snapshot:
            return Snapshot(
                pid=os.getpid(),
                started_s=self._process.create_time(),
                tag=os.environ.get("NEURON_PROCESS_TAG", "")[:255] or str(os.getpid()),
                claims=tuple(self._claims.values()),
                clock_s=clock_s,
                outcomes=outcomes,
                recent_s=recent.clock_s,
                recent_outcomes=dict(recent.outcomes),
                programs=tuple(self._state(entry, recent.calls[entry]) for entry in entries),
            )

        short = [
            entry
            for entry in entries
            if entry.machine not in self._claims or len(self._claims[entry.machine].cores) < entry.cores
        ]
        if not short:
            return write_snapshot(folder, snapshot())
        with FileLock(folder / "cores.lock", timeout=1, mode=0o600):  # A claim counts once it is in a snapshot.
            others = [claim for other in read_snapshots(folder) if other.pid != os.getpid() for claim in other.claims]
            self._claims |= {
                entry.machine: claim_cores(entry.machine, entry.cores, others)
                for entry in sorted(short, key=lambda entry: entry.cores)
            }
            return write_snapshot(folder, snapshot())

    def _state(self, entry: _Entry, recent_calls: int) -> ProgramState:
        """Models go to the process's cores in turn, as on the real runtime."""
        owned = self._claims[entry.machine].cores
        first = (entry.fields["model_id"] - 10_001) % (len(owned) // entry.cores) * entry.cores
        place: dict[str, Any] = {
            "claim": list(self._claims).index(entry.machine),
            "cores": owned[first : first + entry.cores],
        }
        return ProgramState(**entry.fields | entry.details | place, recent_calls=recent_calls)

    def _list_operators(self, entry: _Entry) -> None:
        program, started_s = entry.program(), time.thread_time()
        can_afford = self._listed < PROGRAMS_LISTED_AT_ONCE or self._listing_s < LISTING_SHARE_OF_TIME * (
            time.monotonic() - self._started_s
        )
        if entry.details or program is None or not can_afford:
            return
        tables = ProgramTables(program.trace, 0, 1)
        rows = records_of(
            tables.groups.head(TOP_OPERATORS)[["op", "module", "count", "total_s", "bound", "intensity", "ridge"]]
        )
        entry.details = {
            "memory_bytes": tables.peak.bytes_by_kind,
            "busy_shares": tables.busy_shares,
            "operators": tuple(OperatorGroup(*row.values()) for row in rows),
            "unmodelled_ops": tuple(tables.summary.unmodelled_ops),
        }
        self._listed, self._listing_s = self._listed + 1, self._listing_s + time.thread_time() - started_s


_REACHED_THE_DEVICE = ("completed", "completed_with_num_err")
_current = Publisher()


def publisher() -> Publisher:
    return _current


def _start_afresh() -> None:
    global _current
    _current = Publisher()


atexit.register(lambda: _current.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
