"""Small vision-language models and encoder-decoders, with weights lively enough that greedy tokens vary."""

import torch
import transformers

from zoo import CONFIGS

_TEXT = CONFIGS["llama"][1] | {"head_dim": 8, "num_hidden_layers": 2, "eos_token_id": None}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_FIXED_TOWER = _TOWER | {"image_size": 16, "patch_size": 4}
_GRID_TOWER = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4
}  # fmt: skip
_ROWS_AND_COLUMNS = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_SEQ2SEQ = {"eos_token_id": None, "decoder_start_token_id": 1}

MODELS = {
    "llava": {"text_config": _TEXT, "vision_config": _FIXED_TOWER, "image_token_index": 99},
    "gemma3": {
        "text_config": _TEXT | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _FIXED_TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": 99,
    },
    "mistral3": {"text_config": _TEXT, "vision_config": _FIXED_TOWER | {"head_dim": 8}, "image_token_index": 99},
    "qwen3_vl": {
        "text_config": _TEXT | _ROWS_AND_COLUMNS,
        "vision_config": _GRID_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        "image_token_id": 99,
    },
    "t5": CONFIGS["t5"][1] | _SEQ2SEQ | {"num_decoder_layers": 1},
    "bart": CONFIGS["bart"][1] | _SEQ2SEQ | {"forced_bos_token_id": 7},
    "whisper": CONFIGS["whisper"][1] | _SEQ2SEQ | {"begin_suppress_tokens": None},
}


def write_lively_model(folder, name):
    """Save a model with random weights, and return it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **MODELS[name])
    if "vision_config" in MODELS[name]:
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif name == "whisper":
        model = transformers.AutoModelForSpeechSeq2Seq.from_config(config)
    else:
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.4)
            elif parameter.all():  # Norms with random signs keep a tied head from repeating its input.
                parameter.normal_()
    model.save_pretrained(folder)
    return model.eval()
