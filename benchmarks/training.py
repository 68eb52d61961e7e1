"""The whole of `run` on a training step of Llama-3-70B on 1,024 cores, with 256 accumulated batches and with 8."""

import tempfile
from pathlib import Path

from processes import MODELS, PROFILE, in_turn

SET_UP = (
    "--phase train --instance trn1.32xlarge --nodes 32 --tp 32 --pp 8 --dp 4 --seq 8192 --dtype bf16 --zero 1 "
    "--sequence-parallel --recompute selective --master-weights --no-cache"
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        pages = {batches: Path(folder, f"{batches}.html") for batches in (8, 256)}
        run = [PROFILE, "run", MODELS / "llama-3-70b", *SET_UP.split()]
        few, many = in_turn(*([*run, "--grad-accum", batches, "--html", page] for batches, page in pages.items()))
        print(
            f"256 batches take {many.cpu_s:.1f} s of CPU, {many.cpu_s / few.cpu_s:.2f}x that of 8, and "
            f"{many.peak_mb / few.peak_mb:.2f}x the memory; the report is {pages[256].stat().st_size / 1e6:.1f} MB"
        )
