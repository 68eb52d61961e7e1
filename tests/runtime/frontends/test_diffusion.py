"""A diffusers folder is a MODEL. The pipelines here are tiny, and have configurations alone."""

import json
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from neuronscope.profiler.recording.compiled_model import CompiledPath
from neuronscope.profiler.running.chains import compile_chain
from neuronscope.profiler.running.estimate import compile_program
from neuronscope.profiler.running.loading import prepare
from neuronscope.profiler.sweep.rows import SweepRow
from neuronscope.profiler.sweep.worker import evaluate_chain
from neuronscope.runtime.frontends.models.loader import load_chain
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.notes import encode_note
from neuronscope.traces.settings.options import Options

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 50}
CLIP = {"model_type": "clip_text_model", "hidden_size": 8, "max_position_embeddings": 7, **SMALL}
VAE = {
    "block_out_channels": [4, 4],  # Two blocks halve each side once.
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "norm_num_groups": 2,
    "shift_factor": 0.0,
}
UNET = {
    "sample_size": 4,
    "block_out_channels": [8],
    "down_block_types": ["DownBlock2D"],
    "up_block_types": ["UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "attention_head_dim": 2,
    "cross_attention_dim": 8,
}
FLUX = {
    "in_channels": 16,
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 2,
    "attention_head_dim": 8,
    "axes_dims_rope": [2, 2, 4],
    "joint_attention_dim": 12,
    "pooled_projection_dim": 8,
}
T5 = {"model_type": "t5", "d_model": 12, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 50}
SHARED = {
    "text_encoder": ("transformers", "CLIPTextModel", CLIP | {"dtype": "bfloat16"}),
    "tokenizer": ("transformers", "CLIPTokenizer", None),
    "vae": ("diffusers", "AutoencoderKL", VAE),
}
PIPELINES = {
    "StableDiffusionPipeline": {
        "unet": ("diffusers", "UNet2DConditionModel", UNET),
        "scheduler": ("diffusers", "PNDMScheduler", {"skip_prk_steps": True, "steps_offset": 1}),
        "safety_checker": ("stable_diffusion", "StableDiffusionSafetyChecker", None),
    },
    "FluxPipeline": {
        "text_encoder_2": ("transformers", "T5EncoderModel", T5),
        "tokenizer_2": ("transformers", "T5TokenizerFast", None),
        "transformer": ("diffusers", "FluxTransformer2DModel", FLUX),
        "scheduler": ("diffusers", "FlowMatchEulerDiscreteScheduler", {}),
    },
}


def write_pipeline(class_name="StableDiffusionPipeline"):
    index = {"_class_name": class_name}
    for name, (library, component_class, config) in (SHARED | PIPELINES[class_name]).items():
        index[name] = [library, component_class]
        if config is not None:
            file = Path("pipe", name, "scheduler_config.json" if name == "scheduler" else "config.json")
            file.parent.mkdir(parents=True)
            file.write_text(json.dumps(config | {"_class_name": component_class}))
    Path("pipe/model_index.json").write_text(json.dumps(index))
    return "pipe"


def chain_of(folder, **request):
    return load_chain(Request(model=folder, **request), lambda _: None)


def calls_of(chain):
    return [(link.graph.name, link.graph.workload.batch, chain.calls.count(at)) for at, link in enumerate(chain.links)]


def test_an_image_takes_the_sum_of_its_calls_in_every_view(cli):
    flags = "--steps", 4, "--dp", 2, "--batch", 3, "--max-latency", "1us", "--quantize", "int8", "--keep", "vae"
    printed = cli("run", write_pipeline(), *flags, "--no-advice").out
    document = cli("view", "pipe.nstrace", "--output-format", "json").json()
    image, programs = document["image"], document["programs"]
    time_s = sum(program["calls"] * program["summary"]["latency_s"] for program in programs)

    # The prompt and the empty one are each encoded, and PNDM makes one more call than it has steps.
    assert [(item["name"], item["calls"]) for item in programs] == [("text_encoder", 2), ("unet", 5), ("vae.decode", 1)]
    assert (image["width"], image["height"], image["guidance"]) == (4 * 2, 4 * 2, "pair")
    assert document["job"]["time_s"] == image["latency_s"] == pytest.approx(time_s)
    assert document["summary"] == programs[1]["summary"]
    assert image["images_per_s"] == pytest.approx(2 * 3 / time_s)
    assert image["usd_per_image"] == pytest.approx(document["usd_per_hour"] / 3600 * time_s / (2 * 3))
    assert document["meets_target"] is False
    for view in printed, Path("pipe.html").read_text():
        assert "for 3 images" in view
        assert "safety_checker is left out" in view


def test_each_program_holds_the_other_components_and_a_sweep_goes_by_the_image():
    chain = chain_of(write_pipeline(), steps=2, guidance="split")
    encoder, unet, vae = compile_chain(chain, Options())
    alone = compile_program(chain.links[1].graph, Options())
    encoded = msgspec.msgpack.encode(chain, enc_hook=encode_note)
    row = evaluate_chain(encoded, Options(), SweepRow(args=""))

    assert calls_of(chain) == [("text_encoder", 1, 2), ("unet", 1, 3), ("vae.decode", 1, 1)]
    assert [program.options.dp for program in (encoder, unet, vae)] == [1, 2, 1]
    others_bytes = encoder.stage_weight_bytes[0] + vae.stage_weight_bytes[0]
    assert others_bytes == pytest.approx(2 * (encoder.parameters + vae.parameters), rel=0.05)  # They are in BF16.
    assert unet.peak_memory_bytes == alone.peak_memory_bytes + others_bytes
    assert (row.throughput_unit, row.throughput_per_s) == ("images", pytest.approx(1 / row.latency_s))
    assert "needs 4 cores" in evaluate_chain(encoded, Options(tp=2), SweepRow(args="")).reason


def test_a_transformer_without_a_guidance_pair_gets_its_own_defaults():
    chain = chain_of(write_pipeline("FluxPipeline"), image_size="24x16")
    denoiser = chain.links[2].graph

    assert calls_of(chain) == [
        ("text_encoder", 1, 1),
        ("text_encoder_2", 1, 1),
        ("transformer", 1, 28),
        ("vae.decode", 1, 1),
    ]
    assert (chain.diffusion.width, chain.diffusion.height, chain.diffusion.guidance) == (24, 16, "none")
    assert denoiser.outputs[0].shape == (1, (24 // 4) * (16 // 4), 16)  # A token is 2 x 2 latents, or 4 x 4 pixels.
    assert not any(node.host_reason for node in compile_program(denoiser, Options()).graph.nodes)


@pytest.mark.parametrize(("pipeline", "name"), [("StableDiffusionPipeline", "unet"), ("FluxPipeline", "transformer")])
def test_a_lone_denoiser_with_weights_gives_eager_outputs_when_sharded(pipeline, name):
    import diffusers

    folder = Path(write_pipeline(pipeline), name)
    _, class_name, config = PIPELINES[pipeline][name]
    getattr(diffusers, class_name)(**config).save_pretrained(folder)
    request = Request(model=str(folder), image_size="32", seq=5, batch=2)
    job = prepare(request, {"tp": 2}, lambda _: None)
    path = CompiledPath(job.captured, job.options)
    attentions = [node for node in path.program.graph.nodes if "attention" in node.op]

    torch.testing.assert_close(path.run(job.captured.example), job.captured.eager_outputs)
    # Each rank has one of the two heads, both in joint attention and in a block with attention beside its MLP.
    assert [node.output.shape[1] for node in attentions] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile pipe", "only `run` and `sweep` take"),
        ("generate pipe", "only `run` and `sweep` take"),
        ("run pipe --phase train", "name that component's folder"),
        ("run pipe --image-size 9", "divisible by 8"),
        ("run pipe --image-size 0x4", "takes pixels"),
        ("run pipe --image-size 20000", "Lower --batch or --image-size"),
        ("run pipe/unet --steps 4", "Name the whole pipeline"),
        ("run --steps 4", "not a diffusion model"),
    ],
)
def test_what_cannot_be_done_is_refused(cli, arguments, message):
    write_pipeline()

    assert message in cli(*arguments.split(), status=2).err


def test_a_huge_batch_does_not_fit(cli):
    assert "at batch 100,000,000" in cli("run", write_pipeline(), "--batch", 10**8, "--steps", 1, status=3).err


def test_without_diffusers_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)

    assert "pip install 'neuronscope[diffusers]'" in cli("run", write_pipeline(), status=2).err
