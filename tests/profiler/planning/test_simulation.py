"""The queue, against cases that can be derived by hand. A step's time here is a plain function of its shape."""

import numpy as np
import pytest

from neuronscope.profiler.planning.load import Lengths, Load, load_at_rate, load_of_users
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.simulation import simulate
from neuronscope.profiler.planning.step_times import CompiledSteps, DynamicSteps


def time_s(shape):
    """A token that is read takes 1 ms. A decode step takes 10 ms, and 1 µs for each position of each sequence."""
    if shape.phase == "decode":
        return 0.01 + 1e-6 * shape.batch * shape.context
    return 1e-3 * shape.batch * shape.width


def served(load, replicas=1, *, is_static=True, **settings):
    server = Server(
        **{"max_batch": 4, "max_len": 1000, "buckets": (128, 256, 512)} | settings, has_static_shapes=is_static
    )
    times = (CompiledSteps if is_static else DynamicSteps)(time_s, server)
    unpadded = DynamicSteps(time_s, server) if is_static else None
    return simulate(load, server, times, replicas, unpadded=unpadded, kept_steps=10**6)


def requests(*rows, blocks=None):
    arrival_s, prompt, output = map(np.array, zip(*rows, strict=True))
    return Load(prompt_tokens=prompt, output_tokens=output, arrival_s=arrival_s, prefix_blocks=blocks, block_tokens=128)


def test_one_user_pays_for_whole_buckets_and_a_whole_batch():
    (request,) = served(requests((0, 200, 101))).requests

    assert request["first_token_s"] == pytest.approx(0.256)
    assert request["prefill_padding_s"] == pytest.approx(0.056)
    # Positions 201 to 256 lie in one bucket, and the other 44 in the next.
    assert request["decode_s"] == pytest.approx(56 * (0.01 + 4 * 256e-6) + 44 * (0.01 + 4 * 512e-6))
    assert request["end_s"] == pytest.approx(request["first_token_s"] + request["decode_s"])


def test_one_user_of_a_gpu_pays_only_for_what_is_there():
    (request,) = served(requests((0, 200, 101)), is_static=False).requests

    assert request["first_token_s"] == pytest.approx(0.2)
    assert request["decode_s"] == pytest.approx(sum(0.01 + 1e-6 * length for length in range(201, 301)))


def test_a_prefill_stalls_the_sequences_that_decode():
    first, second = served(requests((0, 100, 21), (0.2, 500, 1))).requests

    assert first["end_s"] - first["first_token_s"] - first["decode_s"] == pytest.approx(0.512)
    assert 0 <= second["start_s"] - 0.2 < 0.011  # It waits for the step in progress.


def test_chunks_pay_for_their_own_width_and_on_a_gpu_carry_the_decoding():
    load = requests((0, 100, 21), (0.2, 500, 1))

    _, second = served(load, chunk_tokens=128, buckets=()).requests
    assert second["first_token_s"] - second["start_s"] == pytest.approx(4 * 0.128)
    assert [steps.kind for steps in served(load, chunk_tokens=128, is_static=False).steps].count("mixed") == 4


def test_a_single_slot_is_an_m_d_1_queue():
    service_s, rate_per_s = 0.128, 0.6 / 0.128
    history = served(load_at_rate(rate_per_s, "poisson", Lengths(100, 100), Lengths(1, 1), 20_000), max_batch=1)
    waits_s = history.requests["start_s"] - history.requests["arrival_s"]

    assert waits_s.mean() == pytest.approx(0.6 * service_s / (2 * (1 - 0.6)), rel=0.05)  # Pollaczek-Khinchine.


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("output", [Lengths(1, 60), Lengths(0, 0)])
def test_users_obey_littles_law(is_static, output):
    rows = served(load_of_users(12, Lengths(10, 400), output, 2400), replicas=2, is_static=is_static).requests
    latency_s = (rows["end_s"] - rows["arrival_s"]).mean()

    assert len(rows) / rows["end_s"].max() * latency_s == pytest.approx(12, rel=0.04)


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("settings", [{}, {"chunk_tokens": 64}, {"cache_tokens": 1000}, {"tokens_per_step": 2.5}])
def test_no_request_or_token_is_lost(is_static, settings):
    load = load_at_rate(3, "poisson", Lengths(1, 1000), Lengths(1, 80), 300)
    history = served(load, replicas=3, is_static=is_static, **settings)
    rows = history.requests
    fits = load.prompt_tokens + load.output_tokens <= 1000

    assert (len(rows), history.refused) == (fits.sum(), (~fits).sum())
    assert list(rows["output_tokens"]) == list(load.output_tokens[fits])
    assert (np.diff([rows[name] for name in ("arrival_s", "start_s", "first_token_s", "end_s")], axis=0) >= 0).all()
    assert (rows["decode_s"] >= 0.01 * (rows["output_tokens"] - 1) / settings.get("tokens_per_step", 1) - 1e-9).all()
    assert max(steps.sequences for steps in history.steps) <= 4
    assert max(steps.cache_tokens for steps in history.steps) <= settings.get("cache_tokens", 4000)


def test_a_cached_prefix_is_not_read_again_until_it_is_evicted():
    load = requests(
        (0, 300, 1),
        (1, 400, 1),
        (2, 600, 1),
        (3, 300, 1),
        blocks=[(1, 2, 3), (1, 2, 4, 5), (6, 7, 8, 9, 10), (1, 2, 3)],
    )

    assert list(served(load, has_prefix_cache=True).requests["cached_tokens"]) == [0, 256, 0, 256]
    # Five blocks fit. The third prompt's four leave room for only the first block of the others.
    assert list(served(load, has_prefix_cache=True, cache_tokens=640).requests["cached_tokens"]) == [0, 256, 0, 128]


def test_a_cached_prefix_and_the_rest_of_the_prompt_each_have_a_bucket():
    server = Server(max_batch=1, max_len=1000, buckets=(128, 256, 512), has_static_shapes=True)
    contexts = CompiledSteps(lambda shape: shape.context, server)

    assert [contexts.prefill_s(400, cached) for cached in (0, 100, 600)] == [512, 128 + 512, 1000]


def test_a_batch_takes_all_who_wait_and_is_padded_to_its_longest():
    rows = served(requests((0, 100, 0), (0.01, 10, 0), (0.02, 200, 0), (0.03, 10, 0))).requests

    assert list(rows["end_s"]) == pytest.approx([0.128, *[0.128 + 4 * 0.256] * 3])
