"""The files of a model's folder that its libraries read."""

from pathlib import Path

# These are configurations, weights, the tokenizer and the model's own code. Results that a user keeps in the same
# folder are not among them.
_PATTERNS = (
    "*config.json",
    "*/*config.json",
    "model_index.json",
    "*/*.safetensors",
    "*/*.bin",
    "*.index.json",
    "*/*.index.json",
    "*.safetensors",
    "*.bin",
    "*.gguf",
    "*.py",
    "tokenizer*.json",
    "tekken.json",
    "*vocab*.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
    "chat_template.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*.spm",
    "*.codes",
    "*.tiktoken",
)
DUMP_SUFFIX = "-dump.safetensors"
MAX_HEADER_BYTES = 100_000_000
"""The safetensors format allows no longer header."""


def files_of_model(folder: Path) -> list[Path]:
    found = {path for pattern in _PATTERNS for path in folder.glob(pattern)}
    return sorted(path for path in found if not path.name.endswith(DUMP_SUFFIX))
