"""Write the Chrome trace-event format, which Perfetto and chrome://tracing read."""

import gzip
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from neuronscope.traces.files import PathLike, replace_file
from neuronscope.traces.units import NS_PER_US

Track = tuple[int, int]
"""A track is a process id and a thread id."""


class ChromeTrace:
    """A Chrome trace that is being built. Its methods take times in nanoseconds.

    Perfetto drops slices that overlap on a track, so a slice that would overlap goes onto a copy of its track.
    """

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._processes: dict[str, int] = {}
        self._tracks: dict[tuple[str, str, int], Track] = {}
        self._open_ends_ns: dict[Track, list[int]] = {}
        self._flows = 0

    def _add_metadata(self, name: str, pid: int, tid: int, /, **args: Any) -> None:
        self.events.append({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args})

    def _process_id(self, name: str) -> int:
        if name not in self._processes:
            pid = len(self._processes) + 1
            self._processes[name] = pid
            self._add_metadata("process_name", pid, 0, name=name)
            self._add_metadata("process_sort_index", pid, 0, sort_index=pid)
        return self._processes[name]

    def track(self, process: str, name: str, copy: int = 0) -> Track:
        """Find or make a track. Tracks are shown in the order in which they are first asked for."""
        if (process, name, copy) not in self._tracks:
            # Perfetto takes a thread whose id is its process's for the main thread, and moves it to the top.
            track = (self._process_id(process), 1000 + len(self._tracks))
            self._tracks[process, name, copy] = track
            self._open_ends_ns[track] = []
            self._add_metadata("thread_name", *track, name=f"{name} ({copy + 1})" if copy else name)
            self._add_metadata("thread_sort_index", *track, sort_index=track[1])
        return self._tracks[process, name, copy]

    def add_slice(
        self,
        process: str,
        track_name: str,
        name: str,
        start_ns: float,
        end_ns: float,
        *,
        nests: bool = False,
        **fields: Any,
    ) -> Track:
        """Add a slice, and return the track that it went onto.

        The slices of a track must come in order of their starts. With `nests`, a slice may lie inside an earlier one.
        """
        # Both ends are rounded, since rounding the duration instead would make neighbours overlap.
        start_ns = round(start_ns)
        end_ns = round(end_ns)
        copy = 0
        while True:
            track = self.track(process, track_name, copy)
            open_ends_ns = self._open_ends_ns[track]
            while open_ends_ns and open_ends_ns[-1] <= start_ns:
                open_ends_ns.pop()
            if not open_ends_ns or (nests and end_ns <= open_ends_ns[-1]):
                break
            copy += 1
        open_ends_ns.append(end_ns)
        self._add("X", name, track, start_ns, dur=(end_ns - start_ns) / NS_PER_US, **fields)
        return track

    def add_counter(self, process: str, name: str, time_ns: int, values: Mapping[str, float]) -> None:
        self._add("C", name, (self._process_id(process), 0), time_ns, args=values)

    def add_flow(self, name: str, source: Track, source_ns: int, target: Track, target_ns: int) -> None:
        """Add an arrow between the slices that hold the two instants."""
        self._flows += 1
        self._add("s", name, source, source_ns, cat="flow", id=self._flows)
        self._add("f", name, target, target_ns, cat="flow", id=self._flows, bp="e")

    def _add(self, event_type: str, name: str, track: Track, time_ns: int, **fields: Any) -> None:
        pid, tid = track
        self.events.append(
            {"ph": event_type, "name": name, "pid": pid, "tid": tid, "ts": time_ns / NS_PER_US, **fields}
        )

    def save(self, path: PathLike, about: Mapping[str, Any]) -> None:
        """Write the trace, compressed if the name ends in `.gz`."""
        data = msgspec.json.encode({"traceEvents": self.events, "displayTimeUnit": "ns", "otherData": about})
        if os.fspath(path).endswith(".gz"):
            data = gzip.compress(data, compresslevel=6, mtime=0)
        with replace_file(path) as file:
            file.write(data)
