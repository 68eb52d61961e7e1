"""The models and the prompt of a generation, checked before any weights are read."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import psutil

from neuronscope.runtime.fences.transformers import uses_flex_attention
from neuronscope.runtime.frontends.models.huggingface import HuggingFaceSource
from neuronscope.runtime.frontends.models.loader import find_source
from neuronscope.runtime.frontends.models.made_up_inputs import main_input_name, position_limit
from neuronscope.runtime.frontends.models.prompts import Prompt, make_prompt
from neuronscope.runtime.frontends.models.reference import ExportedProgram, ForeignModel, PythonFunction, StoredProgram
from neuronscope.runtime.frontends.models.request import NoWeightsError, Request, why_no_weights
from neuronscope.runtime.frontends.models.tokenizer import find_tokenizer
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import GIB, format_bytes

MAX_QUICK_WEIGHT_BYTES = 4 * GIB
"""Each token reads all the weights, so past this a laptop needs seconds for each."""


@dataclass(frozen=True, slots=True)
class Loaded:
    """The models and the prompt of one generation."""

    names: list[str]
    models: list[Any]
    """The target comes first, and then the draft if there is one."""
    prompts: list[Prompt]
    """Each model has its own. A draft gets no image."""
    is_made_up: bool
    """The prompt is random tokens, because the user gave no text."""
    tokenizer: Any
    """The tokenizer is None where the run is shape-only, or the target has none."""
    why_shape_only: str | None

    @property
    def prompt(self) -> list[int]:
        """Return the tokens that the decoders read in prefill."""
        return self.prompts[0].tokens[0].tolist()


def _source(request: Request) -> HuggingFaceSource:
    # The kind is checked first, because loading a Python file or a .pt2 runs its code.
    if not isinstance(request.reference, PythonFunction | ExportedProgram | StoredProgram | ForeignModel):
        source = find_source(dataclasses.replace(request, phase="decode"))
        if isinstance(source, HuggingFaceSource):
            return source
    raise InputError(f"generate needs a causal language model as a Hugging Face id or folder, not {request.model}.")


def _have_same_tokens(first: Any, second: Any) -> bool:
    """Tell whether two tokenizers give each ordinary token the same id."""
    first_ids, second_ids = first.get_vocab(), second.get_vocab()
    # A later release of a family may rename its reserved tokens, which no draft needs to guess.
    reserved = {*first.get_added_vocab(), *second.get_added_vocab()}
    ordinary = (first_ids.keys() | second_ids.keys()) - reserved
    return all(first_ids.get(token) == second_ids.get(token) for token in ordinary)


def check_vocabulary(target: HuggingFaceSource, draft: HuggingFaceSource) -> None:
    """Raise if the vocabularies differ. Tables are often padded, so the tokenizers decide where both have one."""
    target_tokenizer = find_tokenizer(target.location, target.request)
    draft_tokenizer = find_tokenizer(draft.location, draft.request)
    if target_tokenizer is not None and draft_tokenizer is not None:
        is_same = _have_same_tokens(target_tokenizer, draft_tokenizer)
    else:
        is_same = target.text_config.vocab_size == draft.text_config.vocab_size
    if not is_same:
        raise InputError(
            f"The draft {draft.name} has another vocabulary ({draft.text_config.vocab_size:,} tokens) than "
            f"{target.name} ({target.text_config.vocab_size:,}), so its guesses mean nothing there. Use a smaller "
            "model with the same tokenizer."
        )


def _check_same_input(target: HuggingFaceSource, draft: HuggingFaceSource) -> None:
    models = [source.model(shape_only=True) for source in (target, draft)]
    if len({main_input_name(model) if model.config.is_encoder_decoder else None for model in models}) > 1:
        raise InputError(
            f"The draft {draft.name} and {target.name} take different inputs. An encoder-decoder needs a draft with "
            "the same kind of encoder, and a decoder one with none."
        )


def _why_shape_only(sources: list[HuggingFaceSource], request: Request) -> str | None:
    """Return the reason to leave the weights out, or None if they should be loaded."""
    if request.shape_only is not None:
        return "that was asked for" if request.shape_only else None
    for source in sources:
        if reason := why_no_weights(source):
            return reason
    size_bytes = sum(item.nbytes for source in sources for item in source.model(shape_only=True).parameters())
    if size_bytes > min(MAX_QUICK_WEIGHT_BYTES, psutil.virtual_memory().available / 3):
        size = format_bytes(size_bytes)
        return f"{size} of weights are too much for this machine (--no-shape-only runs them all the same)"
    return None


def _check_length(source: HuggingFaceSource, prompt_tokens: int, new_tokens: int) -> None:
    limit = position_limit(source.text_config)
    if limit is not None and prompt_tokens + new_tokens > limit:
        raise InputError(
            f"A prompt of {prompt_tokens:,} tokens and {new_tokens:,} new ones are more than the {limit:,} positions "
            f"of {source.name}. Shorten the prompt, or lower --max-new-tokens."
        )


def load(request: Request, draft: str | None, new_tokens: int) -> Loaded:
    """Load the target and the draft, with their weights where this machine can run them, and make the prompt."""
    target = _source(request)
    sources = [target]
    if draft:
        sources.append(_source(dataclasses.replace(request, model=draft, revision=None)))
    if request.prompt is not None and request.seq:
        raise InputError("--seq stands for a prompt of that many tokens. Give it or --prompt, not both.")
    prompt = make_prompt(target.model(shape_only=True), target.location, request)
    for source in sources:
        # With a static cache, transformers' own flex_attention gives other logits than its eager attention does.
        if uses_flex_attention(source.model(shape_only=True).config.get_text_config(decoder=True)):
            raise InputError(
                f"{source.name} asks for flex_attention, with which transformers misreads a static cache. Remove "
                "attn_implementation from its config.json."
            )
        _check_length(source, prompt.tokens.shape[1], new_tokens)
    if draft:
        _check_same_input(target, sources[1])
        check_vocabulary(target, sources[1])
    reason = _why_shape_only(sources, request)
    try:
        models = [source.model(shape_only=bool(reason)) for source in sources]
    except NoWeightsError as absent:
        if request.shape_only is False:
            raise InputError(f"The model cannot really run: {absent}. Leave out --no-shape-only.") from absent
        reason = str(absent)
        models = [source.model(shape_only=True) for source in sources]
    if not reason and (prompt.image or prompt.source):  # Made-up pixels and sounds need values too.
        prompt = make_prompt(models[0], target.location, request)
    prompts = [prompt]
    if draft:
        prompts.append(make_prompt(models[1], target.location, request) if prompt.source else Prompt(prompt.tokens))
    return Loaded(
        names=[source.name for source in sources],
        models=models,
        prompts=prompts,
        is_made_up=request.prompt is None,
        tokenizer=None if reason else find_tokenizer(target.location, request),
        why_shape_only=reason,
    )
