"""What the findings add to `neuron-profile run`: whole processes, with and without them, in turn.

.venv/bin/python benchmarks/advice.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

MODELS = Path(__file__).parents[1] / "profiler/validation/reference/models"
LARGE = ["--instance", "trn1.32xlarge", "--tp", "32"]
CASES = {
    "Built-in demo": [],
    "BERT-base, shape-only": [MODELS / "bert-base"],
    "Llama-3-70B, TP=32, prefill of 2,048": [MODELS / "llama-3-70b", *LARGE, "--phase", "prefill", "--seq", "2048"],
    "Llama-3-70B, TP=32, decode": [MODELS / "llama-3-70b", *LARGE, "--phase", "decode", "--context", "2048"],
}
ROUNDS = 3


def wall_s(arguments: list[str | Path]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started_s = time.perf_counter()
        subprocess.run(
            [Path(sys.executable).with_name("neuron-profile"), "run", *arguments],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - started_s


if __name__ == "__main__":
    for name, arguments in CASES.items():
        pairs = [(wall_s([*arguments, "--no-advice"]), wall_s(arguments)) for _ in range(ROUNDS)]
        ratio = median(advised_s / plain_s for plain_s, advised_s in pairs)
        print(f"| {name} | {median(plain_s for plain_s, _ in pairs):.1f} s | {ratio:.2f}x |", flush=True)
