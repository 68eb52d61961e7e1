"""A simulated service as a Chrome trace, with a process for each replica and tracks for its steps and its requests."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from neuronscope.profiler.analysis.request_time import queue_lengths, request_parts_s, steps_of_replica
from neuronscope.profiler.planning.history import History, Steps
from neuronscope.traces.chrome import ChromeTrace
from neuronscope.traces.files import PathLike
from neuronscope.traces.units import NS_PER_S

MAX_REQUESTS = 2000
"""The trace shows only the first requests, since an overloaded server needs a track for nearly every one."""


def export_service_trace(history: History, path: PathLike, about: Mapping[str, Any]) -> None:
    """Write each replica for as long as its steps were kept. `about` joins the trace's metadata."""
    chrome = ChromeTrace()
    generates = bool(history.requests["output_tokens"].any())
    first_requests = history.requests[:MAX_REQUESTS]
    shown = 0
    for replica in sorted({run.replica for run in history.steps}):
        process = f"Replica {replica} (emulated)"
        steps = steps_of_replica(history, replica)
        numbers = np.flatnonzero((first_requests["replica"] == replica) & (first_requests["end_s"] <= steps[-1].end_s))
        if len(numbers) and len(history.requests) > MAX_REQUESTS:
            last_end_s = first_requests["end_s"][numbers].max()
            steps = [run for run in steps if run.start_s < last_end_s]
        _add_steps(chrome, process, steps, generates)
        _add_requests(chrome, process, numbers, first_requests[numbers], generates)
        for time_s, length in zip(
            *queue_lengths(history.requests[history.requests["replica"] == replica]), strict=True
        ):
            if time_s <= steps[-1].end_s:
                chrome.add_counter(process, "Queue", _ns(time_s), {"requests": int(length)})
        shown += len(numbers)
    chrome.save(path, {"origin": "emulated", **about, "requests": len(history.requests), "requests_shown": shown})


def _ns(time_s: float) -> int:
    return round(float(time_s) * NS_PER_S)


def _add_steps(chrome: ChromeTrace, process: str, steps: list[Steps], generates: bool) -> None:
    """Add a slice for each run of like steps, and the counters of the batch and the cache."""
    # A run that starts as another ends replaces that one's drop to zero.
    levels: dict[int, tuple[int, int]] = {}
    for run in steps:
        start_ns, end_ns = _ns(run.start_s), _ns(run.end_s)
        arguments = {
            "steps": run.repeats,
            "step_s": (run.end_s - run.start_s) / run.repeats,
            "sequences": run.sequences,
        }
        chrome.add_slice(process, "Steps", run.kind, start_ns, end_ns, cat="step", args=arguments)
        levels[start_ns] = run.sequences, run.cache_tokens
        levels[end_ns] = 0, 0
    for time_ns, (sequences, cache_tokens) in levels.items():
        chrome.add_counter(process, "Batch", time_ns, {"requests": sequences})
        if generates:
            chrome.add_counter(process, "Cache", time_ns, {"tokens": cache_tokens})


def _add_requests(
    chrome: ChromeTrace, process: str, numbers: np.ndarray, requests: np.ndarray, generates: bool
) -> None:
    """Put each request on the first track that is free, with its phases nested in it."""
    parts_s = request_parts_s(requests)
    phases = ("queue", "prefill" if generates else "forward", "decode")
    free_from_ns: list[int] = []
    for position, (number, request) in enumerate(zip(numbers, requests, strict=True)):
        marks_ns = [_ns(request[name]) for name in ("arrival_s", "start_s", "first_token_s", "end_s")]
        row = next((row for row, time_ns in enumerate(free_from_ns) if time_ns <= marks_ns[0]), len(free_from_ns))
        free_from_ns[row : row + 1] = [marks_ns[-1]]
        track = f"Requests {row + 1}"

        arguments: dict[str, float] = {
            name: int(request[name]) for name in ("prompt_tokens", "cached_tokens", "output_tokens")
        }
        arguments |= {f"{name}_s": float(times_s[position]) for name, times_s in parts_s.items()}
        chrome.add_slice(process, track, f"request {number}", marks_ns[0], marks_ns[-1], cat="request", args=arguments)
        for phase, start_ns, end_ns in zip(phases, marks_ns, marks_ns[1:], strict=False):
            if end_ns > start_ns:
                chrome.add_slice(process, track, phase, start_ns, end_ns, nests=True, cat="phase")
