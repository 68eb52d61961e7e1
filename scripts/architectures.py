"""Try Hugging Face architectures shape-only, from their default configurations, for the lists in docs/models.md.

Arguments choose among them by name, or name any other class of transformers. Each line says `all`, or what fell short:
an error, an operator with no cost rule or on the host, or more than a fifth of the arithmetic wasted at `--tp 8`.
"""

import re
import sys
import tempfile
from typing import NamedTuple

import transformers

from neuronscope.profiler.running.estimate import compile_program, estimate
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.ops import work_of
from neuronscope.traces.settings.options import Options

# A name that is not a class stands for its causal language model.
KINDS = {
    "Dense language models": "Llama Qwen2 Qwen3 Phi Phi3 GPT2LMHeadModel GPTNeoX GPTJ GPTNeo GPTBigCode OPT Bloom "
    "Falcon Mpt CodeGen Olmo Olmo2 Granite Starcoder2 StableLm Gemma Cohere Glm4 SmolLM3 Nemotron Persimmon Helium "
    "Arcee SeedOss Apertus Ernie4_5 XGLM BioGpt BitNet DiffLlama",
    "Experts": "Mixtral Qwen2Moe Qwen3Moe Olmoe GptOss Llama4 GraniteMoe Phimoe Glm4Moe Ernie4_5_Moe MiniMaxM2",
    "Latent attention": "DeepseekV2 DeepseekV3 DeepseekV32 GlmMoeDsa Glm4MoeLite MiniCPM3 Youtu LongcatFlash "
    "KimiLinear",
    "Sliding windows": "Mistral Gemma2 Gemma3 Cohere2 Olmo3 Exaone4",
    "State spaces and hybrids": "Mamba Mamba2 FalconMamba Jamba Bamba FalconH1 NemotronH Qwen3Next Qwen3_5 "
    "Qwen3_5Moe Lfm2 Rwkv",
    "Encoders": "BertForMaskedLM RobertaModel XLMRobertaModel DistilBertModel ElectraModel DebertaV2Model "
    "ModernBertForMaskedLM AlbertModel MPNetModel RoFormerModel EuroBertModel LongformerModel "
    "BigBirdModel XLNetModel MobileBertModel",
    "Encoder-decoders": "T5ForConditionalGeneration MT5ForConditionalGeneration BartForConditionalGeneration "
    "MBartForConditionalGeneration MarianMTModel PegasusForConditionalGeneration M2M100ForConditionalGeneration "
    "SwitchTransformersForConditionalGeneration",
    "Vision": "ViTModel DeiTModel BeitModel SwinModel Swinv2Model ConvNextModel ConvNextV2Model ResNetModel "
    "RegNetModel MobileNetV2Model MobileViTModel EfficientNetModel PoolFormerModel Dinov2Model DINOv3ViTModel "
    "VideoMAEModel TimesformerModel",
    "Detection and segmentation": "DetrForObjectDetection YolosForObjectDetection RTDetrForObjectDetection "
    "SegformerForSemanticSegmentation DPTForDepthEstimation DepthAnythingForDepthEstimation",
    "Speech": "WhisperForConditionalGeneration Wav2Vec2ForCTC HubertModel WavLMModel ASTModel "
    "Speech2TextForConditionalGeneration",
    "Text and images": "CLIPModel SiglipModel BlipForImageTextRetrieval LlavaForConditionalGeneration",
}
INSTANCE = "trn1.32xlarge"
RANKS = 8
MAX_WASTED_SHARE = 0.2
MIN_LAYERS = 2
DEPTH_FIELDS = ("num_hidden_layers", "decoder_layers", "num_decoder_layers")
LIST_MEMBER = re.compile(r"(?P<list>.*?)\.(?P<index>\d+)(\.|$)")
# These defaults are incomplete, or lack what the published models have.
SETTINGS = {
    "T5ForConditionalGeneration": {"decoder_start_token_id": 0},
    "DetrForObjectDetection": {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}},
    "DeepseekV2": {"num_experts_per_tok": 6},
    "Bamba": {"attn_layer_indices": [1]},
    "Lfm2": {"full_attn_idxs": [1]},
    "GPTNeo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "Bloom": {"hidden_size": 1024, "n_head": 16},
    "Nemotron": {"num_key_value_heads": 8},
}


class Architecture(NamedTuple):
    folder: str
    is_causal: bool
    layers: int
    whole_layers: int
    """The default configuration has this many layers, of which `layers` are tried."""


def layers_to_try(config):
    """Return the fewest layers that include one of each kind."""
    kinds = list(getattr(config, "layer_types", None) or [])
    first_positions = [kinds.index(kind) for kind in set(kinds)]
    first_positions.append(getattr(config, "first_k_dense_replace", 0))
    return max(MIN_LAYERS, max(first_positions) + 1)


def write_config(name, folder):
    """Write the default configuration with only a few layers, since depth changes nothing here but the time."""
    model = getattr(transformers, name, None) or getattr(transformers, f"{name}ForCausalLM")
    settings = {"architectures": [model.__name__]} | SETTINGS.get(name, {})
    whole = model.config_class(**settings)
    layers = layers_to_try(whole)
    # A backbone's later stages read particular layers, so it keeps them all.
    has_stages = any(hasattr(whole, field) for field in ("depths", "backbone_config"))
    depths = {field: getattr(whole, field) for field in DEPTH_FIELDS if getattr(whole, field, None) and not has_stages}
    config = model.config_class(**settings, **{field: layers for field, depth in depths.items() if depth > layers})
    config.save_pretrained(folder)
    is_causal = model.__name__.endswith(("CausalLM", "LMHeadModel"))
    return Architecture(folder, is_causal, layers, max([layers, *depths.values()]))


def flops_at_full_depth(program, architecture):
    """Return the matmul FLOPs of one core, padding included, with the layers weighted as in the whole model."""
    nodes = drop_dead_code(program.graph, on_device=True).nodes
    list_lengths = {}
    for node in nodes:
        if member := LIST_MEMBER.match(node.module):
            list_lengths[member["list"]] = max(list_lengths.get(member["list"], 0), int(member["index"]) + 1)
    total = 0
    for node in nodes:
        flops = work_of(node).model_flops
        member = LIST_MEMBER.match(node.module)
        if member and list_lengths[member["list"]] == architecture.layers:
            flops *= architecture.whole_layers / architecture.layers
        total += flops
    return total


def wasted_share(graph, sharded, architecture):
    """Compare all ranks' arithmetic with that of one core, which pads its experts too."""
    alone = compile_program(graph, Options(instance=INSTANCE))
    return 1 - flops_at_full_depth(alone, architecture) / (RANKS * flops_at_full_depth(sharded, architecture))


def flaws_of(architecture, phase, loader):
    try:
        graph, _ = loader.load(Request(model=architecture.folder, phase=phase, shape_only=True), 1)
        program, trace = estimate(graph, Options(instance=INSTANCE, tp=RANKS))
    except Exception as error:
        return [f"FAILS with {type(error).__name__}: {error}"]
    ops = trace.tables["ops"].to_pandas()
    flaws = []
    for label, rows in {"UNMODELLED": ~ops["modelled"], "on the host": ops["limiter"] == "host"}.items():
        if rows.any():
            flaws.append(f"{label} {' '.join(sorted(set(ops.loc[rows, 'op'])))}")
    if phase != "train":  # A step is derived from the forward pass, and wastes what that does.
        wasted = wasted_share(graph, program, architecture)
        if wasted > MAX_WASTED_SHARE:
            flaws.append(f"WASTES {wasted:.0%}")
    return flaws


def try_architecture(name):
    """Return the flaws of each phase."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            architecture = write_config(name, folder)
        except Exception as error:
            return {"forward": [f"FAILS to be configured: {error}"]}
        loader = GraphLoader()
        phases = ("forward", "decode", "train") if architecture.is_causal else ("forward", "train")
        return {phase: flaws_of(architecture, phase, loader) for phase in phases}


def main(chosen):
    kinds = {name: kind for kind, names in KINDS.items() for name in names.split()}
    names = chosen or list(kinds)
    covered = wasteful = 0
    for name in names:
        found = try_architecture(name)
        text = "; ".join(f"{phase}: {', '.join(flaws)}" for phase, flaws in found.items() if flaws)
        print(f"{kinds.get(name, 'Other')} | {name} | {text or 'all'}", flush=True)
        if "UNMODELLED" not in text and not re.search("(forward|decode): FAILS", text):
            covered += 1
        if "WASTES" in text:
            wasteful += 1
    print(f"{covered} of {len(names)} run inference with a cost rule for every operator.")
    print(f"{wasteful} waste more than {MAX_WASTED_SHARE:.0%} of their arithmetic at --tp {RANKS}.")


if __name__ == "__main__":
    main(sys.argv[1:])
