"""Where the time of a service's requests goes, and how full a replica is meanwhile."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neuronscope.profiler.analysis.causes import Part

if TYPE_CHECKING:
    from neuronscope.profiler.planning.history import History, Steps

SLOWEST_SHARE = 0.01
_ROUNDING_S = 1e-9


def request_parts_s(requests: np.ndarray) -> dict[str, np.ndarray]:
    """Split each request's latency into parts that do not overlap, and that add up to it.

    For a model that does not generate, `prefill` is its one call.
    """
    stalled_s = requests["end_s"] - requests["first_token_s"] - requests["decode_s"]
    return {
        "queue": requests["start_s"] - requests["arrival_s"],
        "prefill": requests["first_token_s"] - requests["start_s"] - requests["prefill_padding_s"],
        "decode": requests["decode_s"] - requests["decode_padding_s"],
        "stalled": np.where(stalled_s > _ROUNDING_S, stalled_s, 0),
        "padding": requests["prefill_padding_s"] + requests["decode_padding_s"],
    }


class RequestTime(NamedTuple):
    """The mean time of some requests, and the parts of it that are not zero."""

    total_s: float
    parts: list[Part]

    def share(self, name: str) -> float:
        return next((part.share for part in self.parts if part.name == name), 0)


def _mean_time(parts_s: Mapping[str, np.ndarray]) -> RequestTime:
    means_s = {name: float(times_s.mean()) for name, times_s in parts_s.items()}
    total_s = sum(means_s.values())
    return RequestTime(total_s, [Part(name, time_s, time_s / total_s) for name, time_s in means_s.items() if time_s])


def mean_request_time(requests: np.ndarray) -> RequestTime:
    return _mean_time(request_parts_s(requests))


def slowest_request_time(requests: np.ndarray) -> RequestTime:
    """Split the latency of the slowest hundredth of the requests, which decide the 99th percentile."""
    return mean_request_time(_slowest(requests, "end_s"))


def slowest_first_token_time(requests: np.ndarray) -> RequestTime:
    """Split the time to the first token, for the hundredth of the requests that wait longest for it."""
    slowest = _slowest(requests, "first_token_s")
    parts_s = request_parts_s(slowest)
    return _mean_time(
        {"queue": parts_s["queue"], "prefill": parts_s["prefill"], "padding": slowest["prefill_padding_s"]}
    )


def _slowest(requests: np.ndarray, until: str) -> np.ndarray:
    order = np.argsort(requests[until] - requests["arrival_s"], kind="stable")
    return requests[order[-ceil(SLOWEST_SHARE * len(requests)) :]]


def step_shares(steps: Sequence["Steps"]) -> dict[str, float]:
    """Return the share of one replica's time that each kind of step takes, and the share in which it is idle."""
    whole_s = steps[-1].end_s - steps[0].start_s
    shares: dict[str, float] = {}
    for run in steps:
        shares[run.kind] = shares.get(run.kind, 0) + (run.end_s - run.start_s) / whole_s
    return shares | {"idle": max(1 - sum(shares.values()), 0)}


def steps_of_replica(history: "History", replica: int) -> list["Steps"]:
    return [run for run in history.steps if run.replica == replica]


def queue_lengths(requests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the times at which the queue changes, and its length from each of them on."""
    times_s = np.unique(np.concatenate([requests["arrival_s"], requests["start_s"]]))
    arrived = np.searchsorted(np.sort(requests["arrival_s"]), times_s, side="right")
    started = np.searchsorted(np.sort(requests["start_s"]), times_s, side="right")
    return times_s, arrived - started


class Occupancy(NamedTuple):
    """A replica over time. Each figure is the mean over a slice of time, whose middle is at `time_s`."""

    time_s: np.ndarray
    sequences: np.ndarray
    waiting: np.ndarray
    cache_tokens: np.ndarray


def occupancy(history: "History", replica: int, slices: int) -> Occupancy:
    """Follow a replica for as long as its steps were kept."""
    steps = steps_of_replica(history, replica)
    starts_s = np.array([run.start_s for run in steps])
    ends_s = np.array([run.end_s for run in steps])
    edges_s = np.linspace(starts_s[0], ends_s[-1], slices + 1)
    changes_s, lengths = queue_lengths(history.requests[history.requests["replica"] == replica])
    return Occupancy(
        time_s=(edges_s[:-1] + edges_s[1:]) / 2,
        sequences=_means(starts_s, ends_s, np.array([run.sequences for run in steps]), edges_s),
        waiting=_means(changes_s, np.append(changes_s[1:], changes_s[-1]), lengths, edges_s),
        cache_tokens=_means(starts_s, ends_s, np.array([run.cache_tokens for run in steps]), edges_s),
    )


def _means(starts_s: np.ndarray, ends_s: np.ndarray, values: np.ndarray, edges_s: np.ndarray) -> np.ndarray:
    """Average between the edges a figure that has each value from its start to its end, and is zero in the gaps."""
    areas = values * (ends_s - starts_s)
    knots_s = np.column_stack([starts_s, ends_s]).ravel()
    integral = np.column_stack([areas.cumsum() - areas, areas.cumsum()]).ravel()
    means: np.ndarray = np.diff(np.interp(edges_s, knots_s, integral)) / np.diff(edges_s)
    return means.clip(min=0)
