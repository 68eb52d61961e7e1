"""`view` of a million operators, beside 100,000.

`generate` stores each program once, so its traces stay small. These are the hard cases: a loop with a growing cache,
which has a program for each step, and one program that holds every step.
"""

import shutil
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from neuronscope.profiler.running.estimate import estimate
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.combine import combine
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.options import Options
from neuronscope.traces.store import save_trace
from processes import MODELS, PROFILE, in_turn


def many_programs(step, steps):
    return combine([step] * steps, range(steps))


def one_program(step, steps):
    (record,), rows = step.manifest.programs, len(step.tables["ops"])
    shifts = {"row": rows, "kernel": rows, "start_ns": record.device_ns, "end_ns": record.device_ns}

    def repeated(table):
        repeats = pa.array(range(steps)).to_numpy().repeat(len(table))
        table = pa.concat_tables([table] * steps)
        moved = {
            name: table[name].to_numpy() + repeats * shift
            for name, shift in shifts.items()
            if name in table.column_names
        }
        return pa.table({name: moved.get(name, table[name]) for name in table.column_names}, schema=table.schema)

    whole = replace(record, device_ns=record.device_ns * steps, model_flops=record.model_flops * steps)
    tables = step.tables | {name: repeated(step.tables[name]) for name in ("ops", "intervals", "buffers")}
    return Trace(replace(step.manifest, programs=(whole,)), tables)


def opening_s(page_file):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started_s = time.perf_counter()
        page.goto(page_file.as_uri())
        page.click("#ops tbody tr")
        return time.perf_counter() - started_s


if __name__ == "__main__":
    graph, _ = GraphLoader().load(Request(model=str(MODELS / "llama-3-1b"), phase="decode"), 1)
    _, step = estimate(graph, Options())
    for build in many_programs, one_program:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{count}.nstrace") for count in (100_000, 1_000_000)]
            for path in paths:
                save_trace(build(step, int(path.stem) // len(step.tables["ops"])), path)
            small, large = in_turn(*([PROFILE, "view", path] for path in paths), rounds=1)
            page = paths[1].with_suffix(".html")
            print(
                f"{build.__name__}: {large.wall_s:.1f} s, {large.wall_s / small.wall_s:.1f}x; the page has "
                f"{page.stat().st_size / 1e6:.1f} MB, and answers a click after {opening_s(page):.1f} s",
                flush=True,
            )
