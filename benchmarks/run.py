"""Run every benchmark, or those named. Each figure is a ratio of two things that are measured in the same run."""

import compileall
import subprocess
import sys
from pathlib import Path

NAMES = (
    "startup",
    "large_model",
    "generate",
    "loops",
    "calls",
    "scaling",
    "long_trace",
    "training",
    "advice",
    "sweep",
    "plan",
    "debug",
    "reader",
    "top",
)

if __name__ == "__main__":
    # An installed copy has its bytecode, as the rivals do. A checkout may not, under PYTHONDONTWRITEBYTECODE.
    for layer in "traces", "runtime", "profiler", "viewer":
        compileall.compile_dir(Path(__file__).parents[1] / layer, quiet=1)
    for name in sys.argv[1:] or NAMES:
        if name not in NAMES:
            sys.exit(f"There is no benchmark {name}. Choose from: {', '.join(NAMES)}.")
        print(f"\n{name}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
