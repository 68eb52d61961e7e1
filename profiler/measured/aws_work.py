"""Gather what each engine of a core did, and when, from the tables of an AWS export."""

from pathlib import Path

import numpy as np
import pandas as pd

from neuronscope.profiler.measured.aws_rows import DMA_LAYER, WORK_COUNTS
from neuronscope.profiler.measured.aws_tables import read_table
from neuronscope.traces.schema import ENGINES

SYNC = "sync"
"""This engine only starts transfers and waits, so it has no lane in a trace."""
UNKNOWN_ENGINE = "unknown"
NO_LAYER = "(no layer)"
_LANE_BY_ENGINE = {
    "pe": "tensor",
    "tensormatrix": "tensor",
    "act": "scalar",
    "dve": "vector",
    "pool": "gpsimd",
    "sp": SYNC,
    **{name: name for name in (*ENGINES, "dma", SYNC)},
}
_WAIT_OPCODES = (
    "EVENT_SEMAPHORE",
    "EVENT_SEMAPHORE_RANGE_CLEAR",
    "NOP",
    "SET_ORDERING_MODE",
    "NOTIFY",
    "COMPARE_BRANCH",
    "DRAIN",
    "WRITE",
    "TENSOR_LOAD",
    "MODIFY_POOL_CONFIG",
)
"""These wait or set up, and AWS's profile-schema-reference.rst does not count them as execution."""
_ON_CHIP = r"(?i)\W*(?:(?:SB|SBUF|PSUM)\W*)+"
"""A transfer's source or destination is text such as `[SB]` or `[OUTPUT]`. Only these are outside HBM."""
_TIMES = ["start_ts", "end_ts"]
_BYTES = ["hbm_read_bytes", "hbm_write_bytes"]
_FLOPS = ["raw_flops", "adjusted_flops", "flops_transpose", "adjusted_flops_transpose"]


def read_active_times(folder: Path) -> pd.DataFrame:
    active = read_table(folder, "ActiveTime", [*_TIMES, "engine"])
    return active.assign(lane=_lanes_of(active["engine"]))


def read_layers(folder: Path) -> pd.DataFrame:
    layers = read_table(folder, "FrameworkInstruction", [*_TIMES, "raw_framework_id", "framework_name", *_BYTES])
    return layers.assign(lane="kernels", layer=layers["framework_name"], hbm_bytes=_total_bytes(layers))


def read_instructions(folder: Path, layers: pd.DataFrame) -> pd.DataFrame:
    """Return the instructions with their lanes, layers and counts. `flops` and `bf16_flops` leave out transposes."""
    names = ["engine", "opcode", "layer", "raw_framework_id", "tensor_instruction_type"]
    table = read_table(folder, "Instruction", [*_TIMES, *names, *_FLOPS, *_BYTES])
    raw_flops, adjusted_flops, transpose_flops, adjusted_transpose_flops = (table[name] for name in _FLOPS)
    # Each column is optional, and any one of three tells how much of an instruction only transposes.
    transpose_share = (transpose_flops / raw_flops).fillna(adjusted_transpose_flops / adjusted_flops).fillna(0)
    transpose_share = transpose_share.mask(_is_one_of(table["tensor_instruction_type"], "TRANSPOSE"), 1).clip(upper=1)
    flops = raw_flops * (1 - transpose_share)
    bf16_flops = (adjusted_flops - adjusted_transpose_flops).fillna(adjusted_flops * (1 - transpose_share))
    return table[[*_TIMES, "engine", "raw_flops", "adjusted_flops", *_BYTES]].assign(
        lane=_lanes_of(table["engine"]),
        layer=_layer_names(table, layers),
        is_wait=_is_one_of(table["opcode"], *_WAIT_OPCODES),
        flops=flops,
        bf16_flops=bf16_flops.clip(lower=0).fillna(flops),
        hbm_bytes=_total_bytes(table),
    )


def read_transfers(folder: Path) -> pd.DataFrame:
    """Return the DMA transfers, with the bytes that each reads from HBM and writes to it."""
    sizes = ["read_bytes", "write_bytes", "transfer_bytes"]
    table = read_table(folder, "DmaPacketAggregated", [*_TIMES, *sizes, "source", "dest"])
    reads_hbm = ~_is_on_chip(table["source"])
    # A transfer that names neither end is counted once, as a read.
    writes_hbm = ~_is_on_chip(table["dest"]) & (table["dest"].notna() | ~reads_hbm)
    size_bytes = table["transfer_bytes"].fillna(table[sizes].max(axis="columns"))
    read_bytes = table["read_bytes"].where(table["source"].notna()).fillna(size_bytes)
    written_bytes = table["write_bytes"].fillna(size_bytes)
    return table[_TIMES].assign(
        lane="dma",
        layer=DMA_LAYER,
        hbm_read_bytes=read_bytes.where(reads_hbm | size_bytes.isna(), 0),
        hbm_write_bytes=written_bytes.where(writes_hbm | size_bytes.isna(), 0),
    )


def read_collectives(folder: Path) -> pd.DataFrame:
    collectives = read_table(folder, "CcOp", [*_TIMES, "operation"])
    return collectives.rename(columns={"operation": "layer"}).assign(lane="link")


def as_work(part: pd.DataFrame) -> pd.DataFrame:
    """Give any of these tables the same columns, and drop its rows that have no proper span."""
    part = part.reindex(columns=[*_TIMES, "lane", "layer", "is_wait", *WORK_COUNTS]).dropna(subset=_TIMES)
    part = part.rename(columns={"start_ts": "start_ns", "end_ts": "end_ns"})
    part = part.astype({"start_ns": np.int64, "end_ns": np.int64, "lane": object} | dict.fromkeys(WORK_COUNTS, float))
    part = part.assign(layer=layer_or_default(part["layer"]), is_wait=part["is_wait"].eq(True))
    return part[part["end_ns"] >= part["start_ns"]]


def layer_or_default(names: pd.Series) -> pd.Series:
    return names.astype(object).fillna("").replace("", NO_LAYER)


def _total_bytes(table: pd.DataFrame) -> pd.Series:
    return table[_BYTES].sum(axis="columns", min_count=1)


def _is_one_of(column: pd.Series, *words: str) -> pd.Series:
    return column.isin([value for value in column.unique() if str(value).strip().upper() in words])


def _is_on_chip(places: pd.Series) -> pd.Series:
    return places.astype(str).str.fullmatch(_ON_CHIP, na=False)


def _layer_names(instructions: pd.DataFrame, layers: pd.DataFrame) -> pd.Series:
    """Return the framework's name for each instruction's layer, or the instruction's own where there is none."""
    distinct_layers = layers.dropna(subset="raw_framework_id").drop_duplicates("raw_framework_id")
    names_by_id = distinct_layers.set_index("raw_framework_id")["framework_name"].to_dict()
    framework_names = instructions["raw_framework_id"].map(names_by_id).astype(object)
    return framework_names.fillna(instructions["layer"].astype(object))


def _lanes_of(engines: pd.Series) -> pd.Series:
    lanes = {}
    for engine in engines.unique():
        bare_name = str(engine).lower().removesuffix("engine").strip(" _")
        lanes[engine] = _LANE_BY_ENGINE.get(bare_name, UNKNOWN_ENGINE)
    return engines.map(lanes)
