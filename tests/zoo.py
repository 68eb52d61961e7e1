"""Small configurations of real architectures."""

import json

import torch
from torch import nn
from torch.nn import functional

_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _ENCODER | {
    "vocab_size": 100,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SEQ2SEQ = {
    "d_model": 32, "vocab_size": 100, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip

CONFIGS = {
    "bert": ("BertForMaskedLM", _ENCODER | {"vocab_size": 100}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 100, "n_positions": 64}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": 100},
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"depths": [1, 2], "hidden_sizes": [16, 32], "embedding_size": 8, "image_size": 32},
    ),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 32, "patch_size": 8}),
    "whisper": ("WhisperForConditionalGeneration", _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 20}),
    "llama": ("LlamaForCausalLM", _DECODER),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt_oss": ("GptOssForCausalLM", _DECODER | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "llama4_text": ("Llama4ForCausalLM", _DECODER | {"head_dim": 8, "num_local_experts": 4}),
    "mobilenet_v2": (
        "MobileNetV2ForImageClassification",
        {"image_size": 32, "depth_multiplier": 0.25, "initializer_range": 0.3},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2, "image_size": 32},
    ),
    "bart": ("BartForSequenceClassification", _SEQ2SEQ),
    "clip": (
        "CLIPModel",
        {
            "text_config": _ENCODER | {"vocab_size": 100},
            "vision_config": _ENCODER | {"image_size": 32, "patch_size": 8},
        },
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        _ENCODER
        | {
            "conv_dim": [8, 8],
            "conv_kernel": [4, 2],
            "conv_stride": [2, 2],
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
        },
    ),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 8}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER | {"head_dim": 8}),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "gpt_neox": ("GPTNeoXForCausalLM", _ENCODER | {"vocab_size": 100}),
    "cohere": ("CohereForCausalLM", _DECODER),
    "mamba": ("MambaForCausalLM", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "vocab_size": 100}),
    "mamba2": (
        "Mamba2ForCausalLM",
        {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4, "vocab_size": 100}
        | {"num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 5},
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _DECODER
        | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
        | {"linear_key_head_dim": 6, "linear_value_head_dim": 10},
    ),
    "bloom": ("BloomForCausalLM", {"hidden_size": 32, "n_layer": 1, "n_head": 4, "vocab_size": 100}),
    "falcon": (
        "FalconForCausalLM",
        {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 100},
    ),
    "olmo2": ("Olmo2ForCausalLM", _DECODER | {"num_hidden_layers": 1}),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 8, "sliding_window": 8}),
}


def write_config(folder, name, **changes):
    architecture, fields = CONFIGS[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"model_type": name, "architectures": [architecture]} | fields | changes)
    )
    return folder


def write_model(folder, name, **changes):
    """With random weights."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(write_config(folder, name, **changes))
    getattr(transformers, config.architectures[0])(config).save_pretrained(folder)
    return folder


class Adapted(nn.Module):
    """A linear layer with an adapter of rank 2, which computes in a wider type, as PEFT's do."""

    def __init__(self, base, dropout=0.0, in_place=False):
        super().__init__()
        self.base, self.dropout, self.in_place = base, nn.Dropout(dropout), in_place
        self.a = nn.Linear(base.in_features, 2, bias=False, dtype=torch.float64)
        self.b = nn.Linear(2, base.out_features, bias=False, dtype=torch.float64)

    def forward(self, x):
        result = self.base(x)
        change = self.b(self.a(self.dropout(x.double()))) * 0.5
        return result.add_(change.float()) if self.in_place else (result + change).float()


def add_adapters(model, **adapter):
    """Freeze a model, and give each of its linear layers an adapter."""
    model.requires_grad_(False)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, Adapted(child, **adapter))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
        )
        self.up = nn.ConvTranspose2d(16, 8, 2, 2)
        self.out = nn.Sequential(nn.Conv2d(48, 2, 1), nn.InstanceNorm2d(2, affine=True), nn.Dropout2d(), nn.Sigmoid())

    def forward(self, images):
        skip = self.down(images)
        middle = self.middle(skip)
        resized = [functional.interpolate(middle, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        return self.out(torch.cat([functional.pad(self.up(middle)[..., 1:], (1, 0)), skip, *resized], 1))


PLAIN = {
    "unet": (UNet, (2, 3, 16, 16)),
    "lstm": (lambda: nn.LSTM(10, 20, 2, batch_first=True, bidirectional=True), (3, 5, 10)),
    "gru": (lambda: nn.GRU(10, 20), (5, 3, 10)),
    "encoder": (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2), (2, 6, 32)),
}
