"""A PEFT adapter's folder is a MODEL."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

from neuronscope.profiler.running.loading import prepare
from neuronscope.runtime.frontends.models.request import Request

WIDTH, RANK = 16, 2
CONFIG = {
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 40,
}
ADAPTER = {"peft_type": "LORA", "r": RANK, "target_modules": ["q_proj"], "base_model_name_or_path": "base"}
ADAPTER_PARAMETERS = 2 * RANK * WIDTH


def write_configs(**changes):
    transformers.LlamaConfig(**CONFIG, architectures=["LlamaForCausalLM"]).save_pretrained("base")
    Path("tuned").mkdir()
    Path("tuned/adapter_config.json").write_text(json.dumps(ADAPTER | {"inference_mode": True} | changes))


def write_weights(model_class, task, **head):
    """Save a base model and an adapter that changes its outputs, and return the two together."""
    import peft

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG, eos_token_id=None)).save_pretrained("base")
    config = peft.LoraConfig(r=RANK, lora_alpha=64, target_modules=["v_proj"], task_type=task, init_lora_weights=False)
    model = peft.get_peft_model(model_class.from_pretrained("base", **head), config).eval()
    model.save_pretrained("tuned")
    return model


@pytest.mark.parametrize(("phase", "tokens"), [("forward", 5), ("prefill", 5), ("decode", 1)])
def test_an_adapter_adds_its_own_work_from_configurations_alone(cli, phase, tokens):
    write_configs(init_lora_weights="pissa")
    flags = "--phase", phase, "--seq", 5, "--no-advice", "--json"
    base, tuned = (cli("run", folder, *flags).json()["summary"] for folder in ("base", "tuned"))

    assert tuned["parameters"] - base["parameters"] == ADAPTER_PARAMETERS
    assert tuned["model_flops"] - base["model_flops"] == 2 * tokens * ADAPTER_PARAMETERS


def test_an_adapter_without_weights_has_the_type_of_its_base(cli):
    write_configs()
    summary = cli("run", "tuned", "--dtype", "bf16", "--no-advice", "--json").json()["summary"]

    assert summary["weight_bytes"] == 2 * summary["parameters"]


def test_only_the_adapter_trains(cli):
    write_configs()
    memory = cli("run", "tuned", "--phase", "train", "--no-advice", "--json").json()["memory_by_kind_bytes"]

    assert memory["optimizer state"] == 2 * 4 * ADAPTER_PARAMETERS  # AdamW keeps two moments in FP32.


def test_generate_gives_the_adapted_models_tokens(cli):
    model = write_weights(transformers.LlamaForCausalLM, "CAUSAL_LM")
    prompt = prepare(Request(model="base", seq=4), {}, lambda _: None).captured.example[0]
    expected = model.generate(input_ids=prompt, max_new_tokens=3)[0, 4:].tolist()
    with model.disable_adapter():
        assert model.generate(input_ids=prompt, max_new_tokens=3)[0, 4:].tolist() != expected

    document = cli("generate", "tuned", "--seq", 4, "--max-new-tokens", 3, "--no-advice", "--json").json()
    assert (document["model"], document["token_ids"]) == ("tuned", expected)


def test_an_adapter_brings_its_own_head():
    model = write_weights(transformers.LlamaForSequenceClassification, "SEQ_CLS", num_labels=3)
    captured = prepare(Request(model="tuned", seq=4), {}, lambda _: None).captured

    torch.testing.assert_close(captured.eager_outputs[0], model(input_ids=captured.example[0]).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "tuned"}, "is an adapter of tuned, which cannot be loaded"),
        ({"target_modules": ["absent"]}, "does not suit its base model"),
        ({"peft_type": "UNHEARD_OF"}, "Cannot read the adapter_config.json"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 8}, "learns 8 tokens of prompt"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_explained(cli, changes, message):
    write_configs(**changes)

    assert message in cli("run", "tuned", status=2).err


def test_without_peft_the_extra_is_named(cli, monkeypatch):
    write_configs()
    monkeypatch.setitem(sys.modules, "peft", None)

    assert "pip install 'neuronscope[peft]'" in cli("run", "tuned", status=2).err
