"""Pre-quantized checkpoints take the bytes that their files do."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from helpers import tables_of
from neuronscope.runtime.frontends.models.loader import capture_source, find_source
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError
from zoo import write_config

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 128}
SIZES |= {"num_key_value_heads": 4, "dtype": "bfloat16"}
ATTENTION, MLP, TABLE, NORMS = 4 * 256 * 256, 3 * 256 * 512, 128 * 256, 3 * 256
PACKED = ATTENTION + MLP
PLAIN_BYTES = 2 * (2 * TABLE + NORMS)
INPUTS, OUTPUTS = 6 * 256 + 512, 5 * 256 + 2 * 512

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8_BYTES = 1 + 4 / 128**2
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
AWQ_BYTES = 1 / 2 + 2.5 / 128  # A group has a 16-bit scale and a 4-bit zero point.
W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
W8 = {"num_bits": 8, "type": "float", "strategy": "channel"}


def compressed(*groups, ignore=("lm_head",), **more):
    named = {f"group_{at}": {"targets": [target], "weights": weights} for at, (target, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, "ignore": list(ignore), **more}


def folder_of(quantization, name="llama", **changes):
    return write_config(Path(name), name, **SIZES | {"quantization_config": quantization} | changes)


def source_of(folder, **request):
    return find_source(Request(model=str(folder), **request))


def graph_of(folder, **request):
    return capture_source(source_of(folder, seq=4, **request), shape_only=True).graph


def stored_bytes(graph, within=""):
    return sum(buffer.size_bytes for buffer in graph.buffers if buffer.is_parameter and within in buffer.name)


def notes_of(tables):
    return " ".join(map(str, tables.record.notes))


@pytest.mark.parametrize(
    ("quantization", "packed_bytes"),
    [
        (FP8, PACKED * FP8_BYTES),
        (FP8 | {"ignored_layers": ["model.layers.*.self_attn"]}, MLP * FP8_BYTES + 2 * ATTENTION),
        ({"quant_method": "fbgemm_fp8"}, PACKED + 4 * OUTPUTS),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*.mlp*"]}, ATTENTION * 9 / 16 + 2 * MLP),
        (AWQ, PACKED * AWQ_BYTES),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, PACKED + 3 * OUTPUTS + 4 * INPUTS),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*mlp.*": {}}},
            ATTENTION * AWQ_BYTES + 4 * 4 * 256 + 2 * MLP,
        ),
        ({"load_in_8bit": True}, PACKED + 4 * OUTPUTS),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, PACKED / 2 + PACKED / 64 * 4),
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True},
            PACKED / 2 + PACKED / 64 + PACKED / 64 / 256 * 4,
        ),
        (compressed(("Linear", W4 | {"symmetric": False})), PACKED / 2 + PACKED / 32 * 2.5),
        (compressed(("Linear", W8), ("re:.*mlp", W4)), ATTENTION + 2 * 4 * 256 + MLP / 2 + MLP / 32 * 2),
        (compressed(("Linear", W8), ignore=["re:.*_proj$"]), 2 * PACKED - TABLE + 2 * 128),  # Only the head is packed.
    ],
)
def test_each_method_stores_its_values_scales_and_zero_points(quantization, packed_bytes):
    assert stored_bytes(graph_of(folder_of(quantization))) == packed_bytes + PLAIN_BYTES


def test_experts_are_packed_and_spared_under_the_checkpoints_names():
    def mlp_bytes(quantization):
        return stored_bytes(graph_of(folder_of(quantization, "mixtral")), "mlp")

    router_bytes = 2 * 4 * 256
    spared = compressed(("Linear", W4), ignore=[r"re:.*block_sparse_moe\.experts\.\d+\.w2"])

    assert mlp_bytes({"quant_method": "mxfp4"}) == 4 * MLP * 17 / 32 + router_bytes
    assert mlp_bytes(AWQ) == 4 * MLP * AWQ_BYTES + router_bytes
    assert mlp_bytes(spared) == 4 * (2 * MLP / 3 * 9 / 16 + MLP / 3 * 2) + router_bytes


def test_a_scheme_in_the_text_config_leaves_the_image_tower_alone():
    spared = FP8 | {"modules_to_not_convert": ["language_model.model.layers.0.mlp"]}
    text = SIZES | {"model_type": "llama", "num_attention_heads": 4, "quantization_config": spared}
    vision = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "image_token_index": 1}
    Path("config.json").write_text(json.dumps(config | {"text_config": text, "vision_config": vision}))

    packed = [buffer for buffer in graph_of(".").buffers if buffer.stored_as]

    assert sum(buffer.elements for buffer in packed) == ATTENTION


def test_ranks_hold_their_share_and_quantize_never_widens():
    graph = graph_of(folder_of(AWQ), phase="decode")
    whole_bytes = PACKED * AWQ_BYTES + PLAIN_BYTES
    halved, on_top = tables_of(graph, tp=2), tables_of(graph, quantize="int8")

    assert halved.summary.weight_bytes == whole_bytes
    assert halved.ops.query("module.str.contains('_proj')")["weight_bytes"].sum() == PACKED * AWQ_BYTES / 2
    assert on_top.summary.weight_bytes == whole_bytes - TABLE + 4 * 128  # Only the head was left to quantize.
    assert "only to the layers that the checkpoint spares" in notes_of(on_top)


def test_activations_follow_the_checkpoints_format_only_when_asked():
    graph = graph_of(folder_of(FP8))

    assert tables_of(graph, instance="trn2.48xlarge").matmul_dtypes == ["bf16"]
    assert "fp8_e4m3" in tables_of(graph, instance="trn2.48xlarge", quantize_activations=True).matmul_dtypes


def test_the_cache_takes_the_checkpoints_format_unless_told_otherwise():
    scheme = compressed(("Linear", W8), kv_cache_scheme={"num_bits": 8, "type": "float"})
    graph = graph_of(folder_of(scheme), phase="decode", context=64)
    own, wide = (tables_of(graph, **options).peak.bytes_by_kind["cache"] for options in ({}, {"kv_dtype": "bf16"}))

    assert wide - own == 2 * 64 * 4 * (2 * 64 - (64 + 4))  # A head of a token has 64 values, and now a scale.


def test_training_widens_the_weights():
    tables = tables_of(graph_of(folder_of(FP8), phase="train"))

    assert tables.summary.weight_bytes == 2 * PACKED + PLAIN_BYTES
    assert "widened on loading" in notes_of(tables)


def test_every_command_keeps_the_formats_and_none_advises_quantizing(cli):
    folder = folder_of(FP8, dtype=None, hidden_size=2048, intermediate_size=8192)
    cli("compile", folder, "--phase", "decode", "-o", "m.nsprog")
    stored = cli("run", "m.nsprog", "--json").json()
    generated = cli("generate", folder, "--seq", 4, "--max-new-tokens", 2, "--no-advice", "--json").json()

    packed = 4 * 2048 * 2048 + 3 * 2048 * 8192
    for result in (stored, generated):
        assert result["summary"]["weight_bytes"] == packed * FP8_BYTES + 2 * (2 * 128 + 3) * 2048
        assert "BF16 is assumed" in " ".join(result["notes"])
    assert stored["findings"]
    assert "Quantize" not in json.dumps(stored["findings"])


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "aqlm"}, "method 'aqlm', which is not modelled. The known methods are fp8"),
        ({"bits": 4}, "names no quant_method"),
        ({"quant_method": "gptq"}, "it lacks 'bits'"),
        (AWQ | {"group_size": "many"}, "'many' is not the size of a group"),
        (compressed(("re:(", W4)), "Cannot use the quantization_config"),
    ],
)
def test_an_unknown_or_broken_scheme_is_refused(quantization, message):
    with pytest.raises(InputError, match=message):
        graph_of(folder_of(quantization))


def test_a_scheme_may_be_in_its_tools_own_file():
    folder = folder_of(None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))

    assert stored_bytes(graph_of(folder)) == PACKED + 7 * 4 + PLAIN_BYTES


def test_a_missing_dtype_comes_from_the_weights_or_is_said_to_be_assumed():
    folder = folder_of(None, dtype=None)
    assumed = graph_of(folder)
    safetensors.torch.save_file({"any": torch.zeros(2, dtype=torch.bfloat16)}, folder / "model.safetensors")
    read = graph_of(folder)

    assert (stored_bytes(assumed), stored_bytes(read)) == (4 * PACKED + 2 * PLAIN_BYTES, 2 * PACKED + PLAIN_BYTES)
    assert "FP32 is assumed" in assumed.notes[0].text
    assert not read.notes
