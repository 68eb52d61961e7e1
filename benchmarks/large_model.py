"""The whole of `run` on Llama-3-70B, beside a script that only builds the model and counts its FLOPs."""

import sys
import tempfile

from processes import MODELS, PROFILE, compared, cost_of, medians

COUNTER = """
import sys, torch, transformers
from torch.utils.flop_counter import FlopCounterMode

with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(sys.argv[1]))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 2048, dtype=torch.long), logits_to_keep=1)
print(counter.get_total_flops())
"""
MODEL = MODELS / "llama-3-70b"
RUN = [PROFILE, "run", MODEL, "--phase", "prefill", "--seq", "2048"]


def one_round():
    with tempfile.TemporaryDirectory() as cache:
        return [
            cost_of(sys.executable, "-c", COUNTER, MODEL),
            cost_of(*RUN, "--instance", "trn1.32xlarge", "--tp", "32", cache=cache),
            cost_of(*RUN, "--instance", "inf2.48xlarge", "--tp", "24", "--quantize", "int8", cache=cache),
        ]


if __name__ == "__main__":
    counter, first, again = medians([one_round() for _ in range(3)])
    print(f"The counter: {counter.wall_s:.1f} s")
    print(f"The first time: {compared(first, counter)}; {first.peak_mb:.0f} MB")
    print(f"Again, with other options: {compared(again, counter)}; {again.peak_mb:.0f} MB")
