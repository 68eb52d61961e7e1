"""The whole of `run` on Llama-3-70B, beside a script that only builds the model and counts its FLOPs."""

import sys

from processes import MODELS, PROFILE, in_turn

COUNTER = """
import sys, torch, transformers
from torch.utils.flop_counter import FlopCounterMode

with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(sys.argv[1]))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 2048, dtype=torch.long), logits_to_keep=1)
print(counter.get_total_flops())
"""
SET_UP = "--instance trn1.32xlarge --tp 32 --phase prefill --seq 2048"

if __name__ == "__main__":
    model = MODELS / "llama-3-70b"
    counter, run = in_turn([sys.executable, "-c", COUNTER, model], [PROFILE, "run", model, *SET_UP.split()])
    print(f"{run.wall_s:.1f} s, {run.wall_s / counter.wall_s:.2f}x the counter; {run.peak_mb:.0f} MB")
