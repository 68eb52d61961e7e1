"""The models and the prompt of a generation, checked before any weights are read."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from neuronscope.runtime.frontends.models.huggingface import HuggingFaceSource
from neuronscope.runtime.frontends.models.loader import find_source
from neuronscope.runtime.frontends.models.made_up_inputs import find_tokenizer, position_limit, text_inputs
from neuronscope.runtime.frontends.models.request import NoWeightsError, Request
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import GIB, format_bytes

MAX_QUICK_WEIGHT_BYTES = 4 * GIB
"""Each token reads all the weights, so past this a laptop needs seconds for each."""


@dataclass(frozen=True, slots=True)
class Loaded:
    names: list[str]
    models: list[Any]
    """The target, then the draft if there is one."""
    prompt: list[int]
    is_made_up: bool
    tokenizer: Any
    why_shape_only: str | None


def _source(request: Request) -> HuggingFaceSource:
    is_file = Path((request.model or "").partition(".py:")[0]).suffix in (".py", ".pt2", ".nsprog") or ".py:" in (
        request.model or ""
    )
    source = None if is_file else find_source(dataclasses.replace(request, phase="decode"))
    if not isinstance(source, HuggingFaceSource):
        raise InputError(f"generate needs a causal language model as a Hugging Face id or folder, not {request.model}.")
    return source


def _check_vocabulary(target: HuggingFaceSource, draft: HuggingFaceSource, request: Request) -> None:
    """Tables are often padded to different sizes, so the tokenizers decide, where both have one."""
    tokenizers = [find_tokenizer(source.location, request) for source in (target, draft)]
    if all(tokenizer is not None for tokenizer in tokenizers):
        own, other = (tokenizer.get_vocab() for tokenizer in tokenizers)
        # A later release of a family may rename its reserved tokens, which no draft needs to guess.
        reserved = {*tokenizers[0].get_added_vocab(), *tokenizers[1].get_added_vocab()}
        is_same = all(own.get(token) == other.get(token) for token in (own.keys() | other.keys()) - reserved)
    else:
        is_same = target.text_config.vocab_size == draft.text_config.vocab_size
    if not is_same:
        raise InputError(
            f"The draft {draft.name} has another vocabulary ({draft.text_config.vocab_size:,} tokens) than "
            f"{target.name} ({target.text_config.vocab_size:,}), so its guesses mean nothing there. Use a smaller "
            "model with the same tokenizer."
        )


def _why_shape_only(sources: list[HuggingFaceSource], request: Request) -> str | None:
    if request.shape_only is not None:
        return "that was asked for" if request.shape_only else None
    size_bytes = sum(item.nbytes for source in sources for item in source.model(shape_only=True).parameters())
    if size_bytes > min(MAX_QUICK_WEIGHT_BYTES, psutil.virtual_memory().available / 3):
        return (
            f"{format_bytes(size_bytes)} of weights are much for this machine (--no-shape-only runs them all the same)"
        )
    return None


def load(request: Request, draft: str | None, new_tokens: int) -> Loaded:
    sources = [_source(dataclasses.replace(request, model=name)) for name in (request.model, draft) if name]
    target = sources[0]
    if request.prompt is not None and request.seq:
        raise InputError("--seq stands for a prompt of that many tokens. Give it or --prompt, not both.")
    prompt = text_inputs(target.text_config, target.location, request)["input_ids"][0].tolist()
    for source in sources:
        if len(prompt) + new_tokens > (limit := position_limit(source.text_config) or len(prompt) + new_tokens):
            raise InputError(
                f"A prompt of {len(prompt):,} tokens and {new_tokens:,} new ones are more than the {limit:,} positions "
                f"of {source.name}. Shorten the prompt, or lower --max-new-tokens."
            )
    if draft:
        _check_vocabulary(target, sources[1], request)
    reason = _why_shape_only(sources, request)
    try:
        models = [source.model(shape_only=bool(reason)) for source in sources]
    except NoWeightsError as absent:
        if request.shape_only is False:
            raise InputError(f"The model cannot really run: {absent}. Leave out --no-shape-only.") from absent
        reason, models = str(absent), [source.model(shape_only=True) for source in sources]
    tokenizer = None if reason else find_tokenizer(target.location, request)
    return Loaded([source.name for source in sources], models, prompt, request.prompt is None, tokenizer, reason)
