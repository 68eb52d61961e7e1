"""A sweep of 200 set-ups of Llama-3-8B, beside separate runs of them.

Every 25th set-up is run, since all 200 would take half an hour; `--all` runs each.
"""

import json
import shlex
import sys
import tempfile
from pathlib import Path
from statistics import mean

from processes import MODELS, PROFILE, cost_of

LISTS = (
    "--phase decode --context 2048 --instance inf2.48xlarge,trn1.32xlarge --batch 1,2,4,8,16 --tp 2,4,8,12,24 "
    "--quantize none,int8,int4,fp8"
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model, saved = MODELS / "llama-3-8b", Path(folder, "rows.json")
        together = cost_of(PROFILE, "sweep", model, *LISTS.split(), "-o", saved)
        rows = json.loads(saved.read_text())["rows"]
    sample = rows[:: 1 if "--all" in sys.argv else 25]
    each_s = mean(
        cost_of(PROFILE, "run", model, *shlex.split(row["args"]), "--json", "--no-advice").wall_s for row in sample
    )
    print(
        f"{len(rows)} set-ups: {together.wall_s:.0f} s, or {together.wall_s / (each_s * len(rows)):.3f}x "
        f"separate runs of {each_s:.1f} s"
    )
