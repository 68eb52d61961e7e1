"""Seeded damage to every kind of file that is read. Each gives a result or one clear error.

FUZZ_ROUNDS raises the number of tries.
"""

import io
import json
import os
import random
import re
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

from helpers import ROOT
from measurements import aws_parquet, aws_summary, gpu_trace
from neuronscope.profiler.measured.open_file import open_trace
from neuronscope.profiler.planning.request_files import read_requests
from neuronscope.traces.errors import NeuronscopeError
from neuronscope.traces.live.monitor_stream import read_stream
from neuronscope.traces.live.monitor_writer import monitor_report
from neuronscope.viewer.cli.main import app
from neuronscope.viewer.terminal.blocks import make_console
from neuronscope.viewer.top.plain_report import plain_report
from onnx_files import with_many_features

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 12))
FIXTURES = ROOT / "tests/fixtures"
ODD = [None, -1, 0, 1, 7, 2**70, 1e308, 0.5, "", "odd", "fp16", [], [[]], [0, 3], {}, True]
ODD_CELLS = [
    *("#N/A", "####", "1,5", "1.234,5", "1e400", "-inf", "nan", "1_0", "\uff11", "²", "0x10", "1.7E+12", "9" * 5000),
    *("15:46.7", "25:61:61", "2/30/2024 1:00 PM", "1/2/24 3:04", "0001-01-01 00:00", "9999-12-31T23:59:59Z"),
    *("2023-11-16T18:15:46+25:00", "2023-11-16 18:15:46 EST", "\0", "\r", '"', ";", ",", "\t", "[1"),
]
FORMATS = ["html", "summary-text", "summary-json", "json", "chrome"]


def damaged_bytes(data, rng):
    at = rng.randrange(len(data))
    return rng.choice([data[:at], data[:at] + rng.randbytes(3) + data[at + 3 :], data[:at] + data[at + 40 :]])


def keys_of(value):
    if isinstance(value, dict):
        return list(value)
    if isinstance(value, list):
        return range(len(value))
    return ()


def damaged_json(data, rng):
    document = json.loads(data)
    places = []
    waiting = [document]
    for value in waiting:
        for key in keys_of(value):
            places.append((value, key))
            waiting.append(value[key])
    holder, key = rng.choice(places)
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD)
    return json.dumps(document).encode()


def damaged_table(data, rng):
    table = pd.read_parquet(io.BytesIO(data), dtype_backend="numpy_nullable")
    column = rng.choice(list(table))
    row = rng.randrange(max(len(table), 1))
    if rng.random() < 0.25 or table.empty:
        reshaped = rng.choice([table.iloc[:0], table.iloc[1:], table.iloc[::-1], table.drop(columns=column)])
        return reshaped.to_parquet(index=False)
    if table[column].dtype == "string":
        values = [None, "", "odd"]
    elif table[column].dtype == "boolean":
        values = [None, False, True]
    else:
        values = [None, -1, 0, 9, 2**61]
    table.loc[row if rng.random() < 0.5 else table.index, column] = rng.choice(values)
    return table.to_parquet(index=False)


def damaged_zip(data, rng):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice([*members, *["manifest.json"] * 3])
    damage = {".json": damaged_json, ".parquet": damaged_table}.get(Path(name).suffix, damaged_bytes)
    members[name] = damage(members[name], rng)
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return result.getvalue()


def damaged_toml(data, rng):
    lines = data.splitlines()
    at = rng.randrange(len(lines))
    lines[at] = lines[at].partition(b"=")[0] + b"= " + rng.choice([*map(json.dumps, ODD), "nan", "inf"]).encode()
    return b"\n".join(lines)


def damaged_cell(data, rng):
    """Replace one number, or one whole cell or name, with something odd."""
    place = rng.choice([*re.finditer(rb"\d+", data), *re.finditer(rb"[^,;\t\r\n]+", data)])
    odd = rng.choice([*map(json.dumps, ODD), *ODD_CELLS])
    return data[: place.start()] + odd.encode() + data[place.end() :]


def damaged_onnx(data, rng):
    """Change or remove one field anywhere in the model. A name may become any other that the model has."""
    model = onnx.ModelProto.FromString(data)
    places = []
    waiting = [model]
    for message in waiting:
        for field, value in message.ListFields():
            items = value if field.is_repeated else [value]
            places += [(message, field, at, item) for at, item in enumerate(items)]
            if field.message_type:
                waiting += items
    message, field, at, item = rng.choice(places)
    names = [value for *_, value in places if isinstance(value, str)]
    choices = {
        int: [-1, 0, 1, 2, 3, 7, 10, 22, 2**31 - 1, -(2**31)],
        float: [0.0, -1.0, float("nan"), float("inf")],
        str: ["", "..", "a\0b", "self", "forward", "Loop", "Split", *rng.sample(names, 8)],
        bytes: [b"", b"\xff" * 8, rng.randbytes(len(item)) if isinstance(item, bytes) else b""],
    }
    odd = None if field.message_type or field.enum_type or rng.random() < 0.1 else rng.choice(choices[type(item)])
    if field.is_repeated:
        del getattr(message, field.name)[at]
        if odd is not None:
            getattr(message, field.name).insert(at, odd)
    elif odd is None:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, odd)
    return model.SerializeToString()


def viewing(path, rng):
    return ["view", path, "--output-format", rng.choice(FORMATS), "--output-file", "out"]


def running(path, rng):
    return ["run", path, "--json", "--no-advice", *rng.choice([[], ["--tp", "2"], ["--auto-cast", "all"]])]


KINDS = {
    "nstrace": (lambda: FIXTURES / "format-1/run.nstrace", damaged_zip, viewing),
    "measured nstrace": (lambda: FIXTURES / "format-1/measured.nstrace", damaged_zip, viewing),
    "nsprog": (lambda: FIXTURES / "format-1/model.nsprog", damaged_zip, running),
    "onnx": (with_many_features, damaged_onnx, running),
    "pytorch": (gpu_trace, damaged_json, viewing),
    "summary": (aws_summary, damaged_json, viewing),
    "parquet": (lambda: f"{aws_parquet()}/Instruction_0.parquet", damaged_table, viewing),
    "device": (
        lambda: ROOT / "examples/devices/gpu.toml",
        damaged_toml,
        lambda path, rng: [*running(FIXTURES / "format-1/model.nsprog", rng), "--instance", path],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_gives_a_result_or_one_clear_error(kind):
    make, damage, command = KINDS[kind]
    source = Path(make())
    data = source.read_bytes()
    path = Path(source.name) if source.is_absolute() else source
    failures = {}
    refused = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        path.write_bytes((damaged_bytes if seed % 6 == 0 else damage)(data, rng))
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                app([*map(str, command(path, rng))], standalone_mode=False, obj=[])
        except NeuronscopeError:
            refused += 1
        except Exception as error:
            failures.setdefault(repr(error)[:120], seed)

    assert not failures, "\n".join(f"seed {seed}: {error}" for error, seed in failures.items())
    assert refused


@pytest.mark.parametrize(
    ("make", "reader"), [(gpu_trace, "open_file.read_pytorch_trace"), (aws_parquet, "aws_parquet.read_aws_parquet")]
)
def test_a_bug_in_a_reader_is_not_blamed_on_the_file(monkeypatch, make, reader):
    monkeypatch.setattr(f"neuronscope.profiler.measured.{reader}", lambda *arguments: int("a bug"))

    with pytest.raises(ValueError, match="a bug"):
        open_trace(make())


@pytest.mark.parametrize(
    "data",
    [
        b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n2023-11-16 18:15:50.99,396,109\n",
        b"time_ms;input;output\n0,5;1.200;44\n20,25;396;109\n",
        b'{"timestamp": 0, "input_length": 600, "output_length": 50, "hash_ids": [0, 1]}\n' * 2,
        b"Date\tTime\tISL\tOSL\r\n11/16/2023\t6:15:46 PM\t374\t44\r\n11/17/2023\t6:15:50 AM\t396\t109\r\n",
    ],
    ids=["clock times", "numbers", "json", "excel"],
)
def test_a_damaged_file_of_requests_gives_a_sound_load_or_one_clear_error(data):
    path = Path("requests")
    refused = 0
    for seed in range(10 * ROUNDS):
        rng = random.Random(seed)
        path.write_bytes((damaged_bytes if seed % 3 == 0 else damaged_cell)(data, rng))
        try:
            load = read_requests(path)
        except NeuronscopeError:
            refused += 1
        else:
            assert load.arrival_s[0] == 0 <= load.arrival_s[-1] < 366 * 86400, seed
            assert (np.diff(load.arrival_s) >= 0).all(), seed
            assert (load.prompt_tokens.min() >= 1, load.output_tokens.min() >= 0) == (True, True), seed

    assert refused


def test_a_damaged_monitor_stream_still_gives_a_reading_for_each_line():
    report = (FIXTURES / "monitor.json").read_bytes()
    for seed in range(10 * ROUNDS):
        damaged = (damaged_bytes if seed % 6 == 0 else damaged_json)(report, random.Random(seed))
        readings = list(read_stream(io.BytesIO(damaged + b"\n" + report)))
        make_console(file=io.StringIO()).print(plain_report(readings[0], 100))

        assert json.dumps(monitor_report(readings[0]))
        assert readings[-1].problem is None
