"""Try Hugging Face architectures shape-only, from their default configurations, for the lists in docs/models.md.

Arguments choose among them by name.
"""

import sys
import tempfile

import transformers

from neuronscope.profiler.running.estimate import estimate
from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.settings.options import Options

KINDS = {
    "Dense language models": "Llama Qwen2 Qwen3 Phi Phi3 GPT2LMHeadModel GPTNeoX GPTJ OPT Bloom Falcon "
    "Olmo2 Granite Starcoder2",
    "Experts": "Mixtral Qwen2Moe Qwen3Moe Olmoe DeepseekV3 GptOss Llama4 GraniteMoe",
    "Sliding windows": "Mistral Gemma2 Gemma3 Cohere2",
    "State spaces and hybrids": "Mamba Mamba2 Jamba Qwen3Next Rwkv",
    "Encoders": "BertForMaskedLM RobertaModel DebertaV2Model ModernBertForMaskedLM AlbertModel LongformerModel",
    "Encoder-decoders": "T5ForConditionalGeneration BartForConditionalGeneration MarianMTModel "
    "SwitchTransformersForConditionalGeneration",
    "Vision": "ViTModel SwinModel ConvNextModel ResNetModel MobileNetV2Model EfficientNetModel Dinov2Model "
    "VideoMAEModel",
    "Detection and segmentation": "DetrForObjectDetection YolosForObjectDetection RTDetrForObjectDetection "
    "SegformerForSemanticSegmentation DPTForDepthEstimation",
    "Speech": "WhisperForConditionalGeneration Wav2Vec2ForCTC HubertModel ASTModel Speech2TextForConditionalGeneration",
    "Text and images": "CLIPModel SiglipModel BlipForImageTextRetrieval LlavaForConditionalGeneration",
}
TRIALS = {"forward": ("forward", 1), "--tp 2": ("forward", 2), "decode": ("decode", 2), "train": ("train", 2)}
# Depth changes nothing here but the time. The hybrids need enough layers to have each kind.
MAX_LAYERS = 8
SETTINGS = {
    "T5ForConditionalGeneration": {"decoder_start_token_id": 0},
    "DetrForObjectDetection": {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}},
}


def write_config(name, folder):
    model = getattr(transformers, name if name.endswith("Model") or "For" in name else f"{name}ForCausalLM")
    config = model.config_class(architectures=[model.__name__], **SETTINGS.get(name, {}))
    if model.__name__.endswith(("CausalLM", "LMHeadModel")) and config.num_hidden_layers > MAX_LAYERS:
        config = model.config_class(architectures=[model.__name__], num_hidden_layers=MAX_LAYERS)
    config.save_pretrained(folder)
    return model.__name__.endswith(("CausalLM", "LMHeadModel"))


def outcome(folder, phase, tp, loader):
    try:
        graph, _ = loader.load(Request(model=folder, phase=phase, shape_only=True), 1)
        _, trace = estimate(graph, Options(instance="trn2.48xlarge", tp=tp))
    except Exception as error:
        return f"no: {type(error).__name__}: {error}"
    ops = trace.tables["ops"].to_pandas()
    unmodelled, on_host = (sorted(set(ops.loc[rows, "op"])) for rows in (~ops["modelled"], ops["limiter"] == "host"))
    outcome = "yes"
    if unmodelled:
        outcome += f", unmodelled {unmodelled}"
    if on_host:
        outcome += f", on the host {on_host}"
    return outcome


if __name__ == "__main__":
    for kind, names in KINDS.items():
        for name in (name for name in names.split() if name in sys.argv or len(sys.argv) == 1):
            with tempfile.TemporaryDirectory() as folder:
                is_causal, loader = write_config(name, folder), GraphLoader()
                found = {
                    label: outcome(folder, *trial, loader)
                    for label, trial in TRIALS.items()
                    if is_causal or label != "decode"
                }
            flaws = "; ".join(f"{label}: {text}" for label, text in found.items() if text != "yes")
            print(f"{kind} | {name} | {flaws or 'all'}", flush=True)
