"""The memory and time of `neuron-profile debug`, beside `run`. It downloads BERT-base and GPT-2."""

from processes import PROFILE, in_turn

CASES = (
    "google-bert/bert-base-uncased --batch 8 --auto-cast all",
    "google-bert/bert-base-uncased --dtype bf16",
    "openai-community/gpt2 --quantize int8",
)

if __name__ == "__main__":
    for case in CASES:
        plain, debugged = in_turn(*([PROFILE, command, *case.split()] for command in ("run", "debug")), rounds=1)
        memory, time = debugged.peak_mb / plain.peak_mb, debugged.wall_s / plain.wall_s
        print(f"debug {case}: {memory:.2f}x the memory of run, and {time:.2f}x its {plain.wall_s:.0f} s", flush=True)
