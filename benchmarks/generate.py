"""A shape-only `generate` of Llama-3-70B with a draft, beside one `run` of its decode step."""

from processes import MODELS, PROFILE, compared, in_turn

LARGE = [MODELS / "llama-3-70b", "--instance", "trn1.32xlarge", "--tp", "32"]
DRAFT = ["--draft", MODELS / "llama-3-1b", "--acceptance", "0.7"]

if __name__ == "__main__":
    run, generate = in_turn([PROFILE, "run", *LARGE, "--phase", "decode"], [PROFILE, "generate", *LARGE, *DRAFT])
    print(f"32 tokens after 128: {compared(generate, run)}")
