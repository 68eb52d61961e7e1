"""A sweep of 200 set-ups of Llama-3-8B, beside separate runs of them.

Every 25th set-up is run, since all 200 would take half an hour; `--all` runs each.
"""

import json
import shlex
import sys
import tempfile
from pathlib import Path
from statistics import mean

from processes import MODELS, PROFILE, Cost, compared, cost_of

LISTS = (
    "--phase decode --context 2048 --instance inf2.48xlarge,trn1.32xlarge --batch 1,2,4,8,16 --tp 2,4,8,12,24 "
    "--quantize none,int8,int4,fp8"
)

MODEL = MODELS / "llama-3-8b"


def mean_run(rows, cache):
    costs = [
        cost_of(PROFILE, "run", MODEL, *shlex.split(row["args"]), "--json", "--no-advice", cache=cache) for row in rows
    ]
    return Cost(*map(mean, zip(*costs, strict=True)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        saved, cache = Path(folder, "rows.json"), f"{folder}/graphs"
        first, again = (cost_of(PROFILE, "sweep", MODEL, *LISTS.split(), "-o", saved, cache=cache) for _ in range(2))
        rows = json.loads(saved.read_text())["rows"]
        sample = rows[:: 1 if "--all" in sys.argv else 25]
        uncached, cached = mean_run(sample, None), mean_run(sample, cache)
    print(f"{len(rows)} set-ups, beside as many first runs of {uncached.wall_s:.1f} s")
    print(f"The first time: {compared(first, uncached, len(rows))}")
    print(f"Again: {compared(again, uncached, len(rows))}")
    print(f"Again, beside runs of {cached.wall_s:.1f} s from the cache: {compared(again, cached, len(rows))}")
