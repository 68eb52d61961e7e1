"""The tokenizer of a Hugging Face model. A model may have none, which is not the same as having a broken one."""

from typing import Any

import transformers

from neuronscope.runtime.frontends.models.configuration import read_configuration
from neuronscope.runtime.frontends.models.model_files import find_model_file
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError, describe

# A model that comes with a tokenizer has at least one of these files.
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
)


def _load(location: str, request: Request) -> Any:
    config = read_configuration(location, request).config
    return transformers.AutoTokenizer.from_pretrained(
        location, config=config, revision=request.revision, trust_remote_code=request.trust_remote_code
    )


def _has_vocabulary(tokenizer: Any) -> bool:
    """Where it finds no vocabulary, transformers often makes a tokenizer of special tokens alone."""
    return len(tokenizer) > len(tokenizer.all_special_ids)


def find_tokenizer(location: str, request: Request) -> Any:
    """Return a model's tokenizer, or None if it has no tokenizer files or no vocabulary. A broken one is an error."""
    try:
        tokenizer = _load(location, request)
    except Exception as error:
        # The type of the error does not tell a missing tokenizer from a broken one, so the files must.
        if not any(find_model_file(location, name, request.revision) for name in _TOKENIZER_FILES):
            return None
        raise InputError(
            f"Cannot load the tokenizer of {location} ({describe(error)}). Replace its files, or install any package "
            "that they need."
        ) from error
    return tokenizer if _has_vocabulary(tokenizer) else None


def tokenizer_for_prompt(location: str, request: Request) -> Any:
    """Return a model's tokenizer, without which `--prompt` cannot be used."""
    try:
        tokenizer = _load(location, request)
        if not _has_vocabulary(tokenizer):
            raise FileNotFoundError("it has no vocabulary")
    except Exception as error:
        raise InputError(
            f"--prompt needs the tokenizer of {location} ({describe(error)}). Use --seq instead."
        ) from error
    return tokenizer
