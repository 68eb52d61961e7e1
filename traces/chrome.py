"""Write the Chrome trace-event format, which Perfetto and chrome://tracing read."""

import gzip
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from neuronscope.traces.files import PathLike, replace_file

Track = tuple[int, int]


class ChromeTrace:
    """Times are given in nanoseconds. Perfetto drops slices that overlap on a track, so each gets a track with room."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._processes: dict[str, int] = {}
        self._tracks: dict[tuple[str, str, int], Track] = {}
        self._open_ends_ns: dict[Track, list[int]] = {}
        self._flows = 0

    def _describe(self, name: str, pid: int, tid: int, /, **args: Any) -> None:
        self.events.append({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args})

    def _process(self, name: str) -> int:
        if name not in self._processes:
            pid = self._processes[name] = len(self._processes) + 1
            self._describe("process_name", pid, 0, name=name)
            self._describe("process_sort_index", pid, 0, sort_index=pid)
        return self._processes[name]

    def track(self, process: str, name: str, copy: int = 0) -> Track:
        """Tracks are shown in the order in which they are first asked for."""
        if (process, name, copy) not in self._tracks:
            # Perfetto takes a thread whose id is its process's for the main thread, and moves it to the top.
            track = self._tracks[process, name, copy] = self._process(process), 1000 + len(self._tracks)
            self._open_ends_ns[track] = []
            self._describe("thread_name", *track, name=f"{name} ({copy + 1})" if copy else name)
            self._describe("thread_sort_index", *track, sort_index=track[1])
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
        """Slices of a track must come in order of start; with `nests`, an outer one before those inside it."""
        start, end = round(start_ns), round(end_ns)  # Rounding a duration instead would make neighbours overlap.
        copy = 0
        while True:
            track = self.track(process, track_name, copy)
            ends = self._open_ends_ns[track]
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or (nests and end <= ends[-1]):
                break
            copy += 1
        ends.append(end)
        self._add("X", name, track, start, dur=(end - start) / 1000, **fields)
        return track

    def add_counter(self, process: str, name: str, time_ns: int, values: Mapping[str, float]) -> None:
        self._add("C", name, (self._process(process), 0), time_ns, args=values)

    def add_flow(self, name: str, source: Track, source_ns: int, target: Track, target_ns: int) -> None:
        """An arrow between the slices that hold the two instants."""
        self._flows += 1
        self._add("s", name, source, source_ns, cat="flow", id=self._flows)
        self._add("f", name, target, target_ns, cat="flow", id=self._flows, bp="e")

    def _add(self, phase: str, name: str, track: Track, time_ns: int, **fields: Any) -> None:
        self.events.append(
            {"ph": phase, "name": name, "pid": track[0], "tid": track[1], "ts": time_ns / 1000, **fields}
        )

    def save(self, path: PathLike, about: Mapping[str, Any]) -> None:
        data = msgspec.json.encode({"traceEvents": self.events, "displayTimeUnit": "ns", "otherData": about})
        with replace_file(path) as file:
            file.write(gzip.compress(data, 6, mtime=0) if os.fspath(path).endswith(".gz") else data)
