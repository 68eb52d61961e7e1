"""GPT-2 with one weight scaled up, so that it overflows in FP16.

neuron-profile debug examples/overflow.py:build --dtype fp16
"""

import transformers

NAME = "openai-community/gpt2"


def build():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    model.transformer.h[2].mlp.c_proj.weight.data *= 64
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)("The quick brown fox jumps", return_tensors="pt")
    return model, {"input_ids": tokens.input_ids, "use_cache": False}
