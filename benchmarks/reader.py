"""Reading a PyTorch profiler trace, beside HolisticTraceAnalysis, which is installed in an environment of its own.

BENCHMARK_TRACE names the trace. The documented figures are for a gzipped V100 training trace from that project's tests.
Memory is measured on a long recording, which is made by repeating that trace's events.
"""

import gzip
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from processes import PROFILE, cost_of, in_turn

THEIRS = """
import sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_dir=sys.argv[1]).get_gpu_kernel_breakdown(visualize=False)
"""
OURS = "import sys, neuronscope; run = neuronscope.load(sys.argv[1]); run.summary, run.ops"
LONG_BYTES = 344e6
COUNTED_UP = re.compile(rb'("(?:ts|correlation|External id|Sequence number)": ?)(\d+)')
SHIFT = 10**7
"""Each repeat starts this many microseconds after the last, and its ids are higher by as much."""


def write_repeated(trace: Path, long: Path) -> None:
    """Repeat a trace's events as they were written, so that each takes as many bytes as in a real file."""
    data = gzip.decompress(trace.read_bytes()) if trace.suffix == ".gz" else trace.read_bytes()
    events = bytes(msgspec.json.decode(data, type=dict[str, msgspec.Raw])["traceEvents"])[1:-1]
    head, _, tail = data.partition(events)
    with long.open("wb") as file:
        for repeat in range(max(round(LONG_BYTES / len(data)), 1)):
            pieces = COUNTED_UP.split(events)
            pieces[2::3] = [b"%d" % (int(number) + repeat * SHIFT) for number in pieces[2::3]]
            file.write((b"," if repeat else head) + b"".join(pieces))
        file.write(tail)


if __name__ == "__main__":
    if "BENCHMARK_TRACE" not in os.environ:
        print("Skipped: set BENCHMARK_TRACE to a PyTorch profiler trace of a GPU.")
        sys.exit()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as traces:
        trace, python = shutil.copy(os.environ["BENCHMARK_TRACE"], traces), Path(folder, "bin/python")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qq", "HolisticTraceAnalysis==0.5.0"], check=True)
        theirs, ours = in_turn([python, "-c", THEIRS, traces], [sys.executable, "-c", OURS, trace], rounds=5)
        print(
            f"{ours.wall_s:.1f} s, {theirs.wall_s / ours.wall_s:.1f}x as fast ({theirs.cpu_s / ours.cpu_s:.1f}x in CPU "
            f"time), in {ours.peak_mb / theirs.peak_mb:.2f}x the memory"
        )
        long = Path(folder, "long/long.json")
        long.parent.mkdir()
        write_repeated(Path(trace), long)
        size_mb = long.stat().st_size / 1e6
        theirs, ours = in_turn([python, "-c", THEIRS, long.parent], [sys.executable, "-c", OURS, long])
        print(f"Repeated to {size_mb:.0f} MB: {ours.wall_s:.1f} s, {theirs.wall_s / ours.wall_s:.1f}x as fast")
        cost = cost_of(PROFILE, "view", long, "--output-format", "html", "--output-file", "long.html")
        print(f"The page of a {size_mb:.0f} MB file: {cost.wall_s:.1f} s, in {cost.peak_mb / size_mb:.2f}x its size")
