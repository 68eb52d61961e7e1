"""Reading a PyTorch profiler trace, beside HolisticTraceAnalysis, which is installed in an environment of its own.

BENCHMARK_TRACE names the trace. The documented figure is for a gzipped V100 training trace from that project's tests.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import in_turn

THEIRS = """
import sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_dir=sys.argv[1]).get_gpu_kernel_breakdown(visualize=False)
"""
OURS = "import sys, neuronscope; run = neuronscope.load(sys.argv[1]); run.summary, run.ops"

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
        f"{ours.wall_s:.1f} s, {theirs.wall_s / ours.wall_s:.1f}x as fast, in {ours.peak_mb / theirs.peak_mb:.2f}x "
        f"the memory"
    )
