import pytest
import torch
import transformers
from generating import MODELS, write_lively_model

from neuronscope.profiler.generation.decoder import Decoder
from neuronscope.profiler.recording.session import Session
from neuronscope.profiler.running.step_capture import StepCapturer
from neuronscope.profiler.running.step_shapes import StepShape
from neuronscope.runtime.frontends.models.loader import find_source
from neuronscope.runtime.frontends.models.prompts import make_prompt
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.models.stepping import Stepper
from neuronscope.runtime.ops import work_of
from neuronscope.runtime.ops.work import Causal, computed_share
from neuronscope.traces.settings.options import Options
from zoo import write_config


@pytest.mark.parametrize(
    ("name", "image", "more"),
    [
        ("llava", "16", []),  # Its features come from a layer before the last, which a hook collects.
        ("qwen3_vl", "16x24", []),  # The image's rows and columns move the positions of the text.
        ("t5", None, ["--tp", 2]),
        ("bart", None, ["--sampling", "host"]),
        ("whisper", None, []),
    ],
)
def test_generate_gives_the_tokens_of_transformers(cli, tmp_path, name, image, more):
    model = write_lively_model(tmp_path / name, name)
    prompt = make_prompt(model, str(tmp_path / name), Request(seq=5, image_size=image))
    inputs = prompt.source
    if image:
        inputs = prompt.image.placed_among(model, prompt.tokens) | {"input_ids": prompt.tokens}
        more = ["--image-size", image]
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:].tolist()

    result = cli("generate", tmp_path / name, "--seq", 5, "--max-new-tokens", 8, *more, "--no-advice", "--json").json()

    assert len(set(expected)) > 3
    assert result["token_ids"] == expected


def decode_summary(cli, tmp_path, name, *more):
    transformers.AutoConfig.for_model(name, **MODELS[name]).save_pretrained(tmp_path / name)
    result = cli("run", tmp_path / name, "--phase", "decode", "--context", 32, *more, "--no-advice", "--json").json()
    return result["summary"], result["notes"]


def test_decode_without_an_image_counts_the_towers_weights_but_not_its_work(cli, tmp_path):
    summary, notes = decode_summary(cli, tmp_path, "llava")
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48

    assert summary["model_flops"] == 2 * (2 * layer + 32 * 100) + 2 * 4 * 4 * 8 * 32
    assert summary["parameters"] == write_lively_model(tmp_path / "whole", "llava").num_parameters()
    assert summary["peak_memory_bytes"] > 4 * summary["parameters"]
    assert "The prompt has no image" in " ".join(notes)


def test_decode_only_reads_the_cross_attention_cache(cli, tmp_path):
    summary, _ = decode_summary(cli, tmp_path, "bart", "--seq", 10)
    # Self-attention has four projections, and cross-attention only those of its query and its output.
    weights = (4 + 2) * 32 * 32 + 2 * 32 * 48 + 32 * 100

    assert summary["model_flops"] == 2 * weights + 4 * 32 * (32 + 10)

    narrow, _ = decode_summary(cli, tmp_path, "bart", "--seq", 10, "--kv-dtype", "bf16")
    assert summary["peak_memory_bytes"] - narrow["peak_memory_bytes"] == 2 * 32 * (32 + 10) * (4 - 2)


def test_an_idle_encoder_is_quantized_as_in_prefill(cli, tmp_path):
    flags = "--seq", 10, "--quantize", "int8"
    whole, _ = decode_summary(cli, tmp_path, "bart", *flags)
    kept, _ = decode_summary(cli, tmp_path, "bart", *flags, "--keep", "k_proj")
    prefill = cli("run", tmp_path / "bart", "--phase", "prefill", *flags, "--no-advice", "--json").json()["summary"]

    assert whole["weight_bytes"] == prefill["weight_bytes"]
    # The encoder, self-attention and cross-attention each have one, with an FP32 scale for each row.
    assert kept["weight_bytes"] - whole["weight_bytes"] == 3 * 32 * (32 * 4 - (32 + 4))


def test_an_indexers_cache_grows_with_the_keys(cli, tmp_path):
    widths = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "index_head_dim"), 8)
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 100, "qk_rope_head_dim": 4, "index_topk": 4}
    config = transformers.GlmMoeDsaConfig(
        **widths, **heads, **sizes, num_hidden_layers=1, initializer_range=1.0, eos_token_id=None
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "m")
    tokens = make_prompt(model, str(tmp_path / "m"), Request(seq=5)).tokens
    expected = model.generate(tokens, max_new_tokens=10, do_sample=False)[0, -10:].tolist()

    result = cli("generate", tmp_path / "m", "--seq", 5, "--max-new-tokens", 10, "--no-advice", "--json").json()

    assert len(set(expected)) > 3
    assert result["token_ids"] == expected


def test_a_sliding_layer_keeps_its_window_and_room_for_guesses(tmp_path):
    request = Request(model=str(write_config(tmp_path / "m", "mistral", num_hidden_layers=1)), phase="decode")
    model = find_source(request).model(shape_only=True)
    stepper = Stepper(model, make_prompt(model, request.model, request))
    decoder = Decoder("m", stepper, Options(), Session(), longest=1024, spare_slots=0)

    decoder.prefill([5] * 1000)
    (prefill,) = decoder.paths.values()
    assert [node.window for node in prefill.graph.nodes if "attention" in node.op] == [8]
    for width, slots in (1, 8), (4, 8 + 3):
        program, _ = decoder.pass_program(width, position=1000)
        caches = [buffer for buffer in program.graph.buffers if buffer.kind == "cache" and buffer.dtype == "fp32"]
        weights = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 32 * 100

        assert [buffer.elements for buffer in caches] == [2 * slots * 8] * 2
        assert program.model_flops == width * (2 * weights + 4 * 32 * slots)


@pytest.mark.parametrize("window", [1, 128, 129, 130, 300, 2000, None])
@pytest.mark.parametrize("cached", [0, 512])
def test_prefill_computes_only_the_tiles_that_the_window_touches(window, cached):
    mask = torch.ones(1024, 1024).tril().triu(1 - (window or 1024))[cached:]
    tiles = mask.view(-1, 128, 8, 128).amax((1, 3))

    assert computed_share(Causal(1024 - cached, 1024, window, cached)) == tiles.mean()


def test_a_prefill_after_cached_tokens_still_skips_the_future(tmp_path):
    folder = write_config(tmp_path / "m", "llama", num_hidden_layers=1, max_position_embeddings=512)
    graph = StepCapturer(Request(model=str(folder), phase="decode")).capture(StepShape("prefill", 1, 384, 512), 1)
    (attention,) = (node for node in graph.nodes if "attention" in node.op)

    assert computed_share(work_of(attention).causal) == (2 + 3 + 4) / 12


def test_refusals(cli, tmp_path):
    llama, t5, whisper = (write_config(tmp_path / name, name) for name in ("llama", "t5", "whisper"))
    for arguments, cause in [
        (["generate", llama, "--image-size", 64], "reads an image among its tokens"),
        (["run", llama, "--image-size", 64], "only prefill reads an image"),
        (["generate", whisper, "--draft", t5, "--acceptance", 1], "take different inputs"),
    ]:
        assert cause in cli(*arguments, status=2).err
