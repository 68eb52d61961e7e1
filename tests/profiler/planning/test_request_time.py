"""Where a request's time goes, and the Chrome trace that shows it, on a server whose steps can be timed by hand."""

import json

import numpy as np
import pytest

from neuronscope.profiler.analysis import request_time
from neuronscope.profiler.planning.load import Lengths, Load, load_at_rate
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.simulation import simulate
from neuronscope.profiler.planning.step_times import CompiledSteps, DynamicSteps
from neuronscope.viewer.export import plan_chrome


def time_s(shape):
    """A token that is read takes 1 ms. A decode step takes 10 ms for each sequence."""
    return 0.01 * shape.batch if shape.phase == "decode" else 1e-3 * shape.batch * shape.width


def served(load, replicas=1, *, is_static=True, **settings):
    server = Server(max_batch=4, max_len=512, buckets=(128, 256), has_static_shapes=is_static, **settings)
    times = (CompiledSteps if is_static else DynamicSteps)(time_s, server)
    return simulate(load, server, times, replicas, unpadded=DynamicSteps(time_s, server), kept_steps=10**6)


@pytest.fixture
def two_requests():
    """Both arrive at once. Each prefill takes 128 ms, and then they share five decode steps of 40 ms."""
    return served(Load(prompt_tokens=np.array([100, 64]), output_tokens=np.array([6, 6]), arrival_s=np.zeros(2)))


def test_the_first_request_is_stalled_while_the_second_is_read(two_requests):
    parts_s = request_time.request_parts_s(two_requests.requests)

    assert parts_s["queue"] == pytest.approx([0, 0.128])
    assert parts_s["prefill"] == pytest.approx([0.100, 0.064])
    assert parts_s["stalled"] == pytest.approx([0.128, 0])
    assert parts_s["decode"] == pytest.approx([5 * 0.02] * 2)
    assert parts_s["padding"] == pytest.approx([0.028 + 5 * 0.02, 0.064 + 5 * 0.02])  # Two of four slots are empty.
    assert request_time.slowest_first_token_time(two_requests.requests).share("queue") == pytest.approx(0.5)


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("chunk_tokens", [None, 64])
@pytest.mark.parametrize("output", [Lengths(0, 0), Lengths(1, 20)])
def test_no_part_is_negative_and_they_add_up_to_the_latency(is_static, chunk_tokens, output):
    load = load_at_rate(5, "poisson", Lengths(10, 300), output, 100)
    requests = served(load, 2, is_static=is_static, chunk_tokens=chunk_tokens).requests
    parts_s = np.array(list(request_time.request_parts_s(requests).values()))

    assert parts_s.min() > -1e-9
    assert parts_s.sum(axis=0) == pytest.approx(requests["end_s"] - requests["arrival_s"])


def test_occupancy_is_the_mean_over_each_slice_of_time(two_requests):
    halves = request_time.occupancy(two_requests, replica=0, slices=2)

    # Of the first 228 ms, the second request waits for 128.
    assert halves.waiting == pytest.approx([128 / 228, 0])
    assert halves.sequences == pytest.approx([2 - 128 / 228, 2])
    assert request_time.step_shares(two_requests.steps) == pytest.approx(
        {"prefill": 256 / 456, "decode": 200 / 456, "idle": 0}
    )


def test_the_chrome_trace_gives_requests_that_overlap_a_track_each(two_requests, tmp_path):
    plan_chrome.export_service_trace(two_requests, tmp_path / "trace.json", {})
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = {name: [] for name in names.values()}
    for event in events:
        if event["ph"] == "X":
            slices[names[event["tid"]]].append((event["name"], event["dur"] / 1000))

    assert slices == {
        "Steps": [("prefill", 128), ("prefill", 128), ("decode", 200)],
        "Requests 1": [("request 0", 456), ("prefill", 128), ("decode", 328)],
        "Requests 2": [("request 1", 456), ("queue", 128), ("prefill", 128), ("decode", 200)],
    }
    assert [event["args"]["requests"] for event in events if event["name"] == "Batch"] == [1, 2, 2, 0]
    assert [event["args"]["requests"] for event in events if event["name"] == "Queue"] == [1, 0]
