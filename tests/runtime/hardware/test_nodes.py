"""Many instances as one device: their network, their price, and degrees that do not match their cores."""

import re
import shlex

import pytest

from neuronscope.runtime.emulator.links import link_time
from neuronscope.runtime.emulator.timing import Collective
from neuronscope.runtime.ir.mesh import group_along
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import InputError

TRN1 = {"instance": "trn1.32xlarge"}
NETWORK_BYTES_PER_S = 0.9 * 800e9 / 8


def timed(kind, size_bytes, axis, **given):
    options = parse_options(TRN1 | given)
    return link_time(Collective(kind, size_bytes, group_along(axis, options)), device_for(options))


@pytest.mark.parametrize(
    ("size_bytes", "measured_us"),
    [(8, 520), (2**16, 1315), (2**20, 1328), (2**24, 2138), (2**27, 6279), (2**30, 41_806)],
)
def test_two_nodes_match_the_published_all_reduce(size_bytes, measured_us):
    assert timed("all_reduce", size_bytes, "dp", nodes=2, dp=64).total_ns / 1000 == pytest.approx(measured_us, rel=0.25)


def test_a_node_sends_a_buffer_once_however_many_of_its_ranks_take_part():
    in_node = timed("reduce_scatter", 2**30, "dp", dp=32)
    on_four = timed("reduce_scatter", 2**30, "dp", nodes=4, dp=128)

    assert on_four.moving_ns - in_node.moving_ns == pytest.approx(3 / 4 * 2**30 / NETWORK_BYTES_PER_S * 1e9)


@pytest.mark.parametrize(
    ("kind", "axis", "layout", "buffers_a_node"),
    [
        ("all_reduce", "dp", {"nodes": 4, "tp": 32, "dp": 4}, 32 * 2 * 3 / 4),
        ("send", "pp", {"nodes": 2, "tp": 32, "pp": 2}, 32),
        ("send", "pp", {"nodes": 2, "tp": 8, "pp": 8}, 8),
        ("send", "pp", {"nodes": 3, "tp": 8, "pp": 3, "dp": 4}, 8),  # The second pipeline lies on two nodes.
    ],
)
def test_the_groups_of_a_node_share_its_network(kind, axis, layout, buffers_a_node):
    assert timed(kind, 2**28, axis, **layout).moving_ns == pytest.approx(
        buffers_a_node * 2**28 / NETWORK_BYTES_PER_S * 1e9
    )


def test_a_group_inside_a_node_does_not_meet_the_network():
    assert timed("send", 2**24, "pp", nodes=8, tp=8, pp=4, dp=8) == timed("send", 2**24, "pp", tp=8, pp=4)


def test_every_node_is_paid_for_at_the_price_of_one():
    assert device_for(parse_options(TRN1 | {"nodes": 3, "dp": 96})).usd_per_hour == 3 * 21.5
    assert device_for(parse_options(TRN1 | {"nodes": 3, "dp": 96, "price": "10"})).usd_per_hour == 30


def test_a_device_file_may_give_a_network(tmp_path):
    path = tmp_path / "box.toml"
    text = "bandwidth_gb_per_s = 1\nmemory_gib = 1\npeak_tflops = { fp32 = 1 }\n"
    path.write_text(text)
    with pytest.raises(InputError, match="--nodes 2 with network_gb_per_s in the device file"):
        device_for(parse_options({"instance": path, "nodes": 2, "dp": 2}))
    path.write_text(f"{text}network_gb_per_s = 4")

    assert timed("all_reduce", 10**9, "dp", instance=path, nodes=2, dp=2).total_ns == pytest.approx(1e9 / 4)


@pytest.mark.parametrize(
    ("given", "remedies"),
    [
        (TRN1 | {"tp": 32, "pp": 8, "dp": 4}, ["--nodes 32"]),
        (TRN1 | {"nodes": 4, "tp": 8, "dp": 32}, ["--nodes 8", "--dp 16"]),
        (TRN1 | {"nodes": 32, "tp": 8, "pp": 4}, ["--nodes 1", "--dp 32"]),
        (TRN1 | {"nodes": 2}, ["--nodes 1", "--dp 64"]),
        (TRN1 | {"nodes": 5, "tp": 32, "pp": 3}, ["--nodes 3"]),
        ({"tp": 8, "pp": 8}, ["--instance trn1.32xlarge --nodes 2"]),
        ({"nodes": 2, "dp": 4}, ["--instance inf2.24xlarge --nodes 1"]),
        ({"instance": "g5.xlarge", "tp": 4, "dp": 4}, ["--instance g5.48xlarge --nodes 2"]),
    ],
)
def test_each_remedy_for_degrees_that_do_not_match_works_at_once(given, remedies):
    with pytest.raises(InputError) as raised:
        device_for(parse_options(given))

    assert re.search(r"Use (.*)\.$", str(raised.value))[1].split(", or ") == remedies
    for words in map(shlex.split, remedies):
        change = {
            flag[2:]: int(value) if value.isdigit() else value
            for flag, value in zip(words[::2], words[1::2], strict=True)
        }
        device_for(parse_options(given | change))
