"""What the findings add to `neuron-profile run`."""

from processes import MODELS, PROFILE, in_turn

LARGE = [MODELS / "llama-3-70b", "--instance", "trn1.32xlarge", "--tp", "32"]
CASES = {
    "Built-in demo": [],
    "BERT-base, shape-only": [MODELS / "bert-base"],
    "Llama-3-70B, TP=32, prefill of 2,048": [*LARGE, "--phase", "prefill", "--seq", "2048"],
    "Llama-3-70B, TP=32, decode": [*LARGE, "--phase", "decode", "--context", "2048"],
}

if __name__ == "__main__":
    for name, arguments in CASES.items():
        plain, advised = in_turn([PROFILE, "run", *arguments, "--no-advice"], [PROFILE, "run", *arguments])
        print(f"{name}: {plain.wall_s:.1f} s without advice, {advised.wall_s / plain.wall_s:.2f}x with it", flush=True)
