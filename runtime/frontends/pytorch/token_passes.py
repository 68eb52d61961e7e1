"""Recognise the calls in which plain code generates: a prefill, and the steps that continue it.

A step is told by what it is given, so a loop that is written by hand counts as transformers' `generate` does. It
takes new tokens beside what the module's last call left behind, or all the last call's tokens with one more.
"""

import sys
import threading
from dataclasses import dataclass
from types import FrameType
from weakref import WeakKeyDictionary

import torch

from neuronscope.runtime.fences.pytorch import storage_key
from neuronscope.runtime.frontends.pytorch.builder import is_cache_path
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.settings.workload import Workload

Named = dict[str, torch.Tensor]

_TOKEN_ARGUMENTS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_WIDEST_STEP = 21
"""transformers' assisted generation checks up to 20 guesses. A wider pass is taken for more of a prompt."""
_NOT_TOKENS = ("mask", "pos")
_NOT_THE_CONTEXT = ("cross_attention", "conv", "ssm", "recurrent")
"""The parts of a cache with these names do not grow with the sequence."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenPass:
    """A call that reads tokens."""

    module: torch.nn.Module
    workload: Workload
    """This is a step's workload, or the one that a call has if steps turn out to follow it."""
    has_cache: bool

    @property
    def is_step(self) -> bool:
        return self.workload.phase == "decode"


@dataclass(frozen=True, slots=True, kw_only=True)
class Given:
    """What a call was given, as read before it ran."""

    tokens: torch.Tensor
    holds_past: bool
    """Its cache is not empty, or it takes back a result of the module's last call."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _LastCall:
    tokens: torch.Tensor
    context: int
    result_storages: frozenset[object]


class PassReader(threading.local):
    """Remembers each module's last call on this thread, and compares the next with it."""

    def __init__(self) -> None:
        self._last_calls: WeakKeyDictionary[torch.nn.Module, _LastCall] = WeakKeyDictionary()

    def read_inputs(self, module: torch.nn.Module, inputs: Named) -> Given | None:
        """Return None for a call without tokens."""
        tokens = _tokens_in(inputs)
        if tokens is None:
            return None
        last = self._last_calls.get(module)
        states = {path: tensor for path, tensor in inputs.items() if tensor is not tokens and _is_state(tensor)}
        # A cache of fixed size is all zeros before its first use.
        holds_past = last is not None and any(
            bool(tensor.any()) if is_cache_path(path) else storage_key(tensor) in last.result_storages
            for path, tensor in states.items()
        )
        return Given(tokens=tokens.detach().clone(), holds_past=holds_past)

    def read_call(self, module: torch.nn.Module, given: Given, graph: Graph, results: list[torch.Tensor]) -> TokenPass:
        outputs = dict(zip(graph.output_tree.tensor_paths(), results, strict=False))
        tokens = given.tokens
        batch, width = tokens.shape[:2]
        last = self._last_calls.get(module)
        context = width
        is_step = has_cache = False
        if last is not None and (given.holds_past or (width == 1 and _keeps_own_cache(graph, tokens, outputs))):
            context = _cached_positions(outputs) or last.context + width
            has_cache = True
            is_step = width == 1 or (width <= _WIDEST_STEP and _gives_logits_of_each(outputs, width))
        elif last is not None:
            is_step = _adds_a_token(last.tokens, tokens) and _gives_logits(tokens, outputs)
        storages = frozenset(storage_key(tensor) for tensor in outputs.values() if _is_state(tensor))
        self._last_calls[module] = _LastCall(tokens=tokens, context=context, result_storages=storages)

        if not is_step:
            workload = Workload("prefill", batch, width, context)
        elif has_cache and width > 1:
            workload = Workload("decode", batch, width, context)
        else:
            workload = Workload("decode", batch, None, context)
        return TokenPass(module=module, workload=workload, has_cache=has_cache)


def request_frame() -> FrameType | None:
    """Return the frame of the outermost `generate` method of a module, under which a request's encoder runs too."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "generate" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            found = frame
        frame = frame.f_back
    return found


def _tokens_in(inputs: Named) -> torch.Tensor | None:
    """Return the tokens that a decoder reads, as ids or as embeddings, with the batch's axis and then the length."""
    known = [inputs[name] for name in _TOKEN_ARGUMENTS if name in inputs]
    ids = [
        tensor
        for path, tensor in inputs.items()
        if tensor.dim() == 2
        and tensor.dtype in (torch.int32, torch.int64)
        and not any(word in path for word in _NOT_TOKENS)
    ]
    return next((tensor for tensor in (*known, *ids) if tensor.dim() > 1 and _has_values(tensor)), None)


def _has_values(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta and tensor.numel() > 0


def _is_state(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() > 1 and _has_values(tensor)


def _cached_positions(outputs: Named) -> int:
    """Return the length of the keys in the cache that a call returns, or 0 if there are none."""
    lengths = [
        tensor.shape[-2]
        for path, tensor in outputs.items()
        if tensor.dim() == 4 and is_cache_path(path) and not any(word in path for word in _NOT_THE_CONTEXT)
    ]
    return max(lengths, default=0)


def _gives_logits(tokens: torch.Tensor, outputs: Named) -> bool:
    """Say whether the first result could score a vocabulary that holds these ids."""
    first = next(iter(outputs.values()), None)
    if first is None or not _is_state(first) or tokens.is_floating_point():
        return False
    return first.shape[-1] > int(tokens.max())


def _gives_logits_of_each(outputs: Named, width: int) -> bool:
    """A pass that checks guesses needs the logits after each. One that reads more of a prompt needs only the last."""
    first = next(iter(outputs.values()), None)
    return first is not None and first.dim() == 3 and first.shape[1] == width


def _keeps_own_cache(graph: Graph, tokens: torch.Tensor, outputs: Named) -> bool:
    writes_state = any(buffer.kind == "state" and buffer.dtype != "int64" for buffer in graph.buffers)
    is_training = any(tensor.requires_grad for tensor in outputs.values())
    return writes_state and not is_training and _gives_logits(tokens, outputs)


def _adds_a_token(earlier: torch.Tensor, tokens: torch.Tensor) -> bool:
    """Say whether the tokens are the earlier ones and one more. At a model's longest length, the first drops out."""
    if tokens.dtype != earlier.dtype:
        return False
    if tokens.shape == earlier.shape:
        has_moved = tokens.shape[1] > 1 and not torch.equal(tokens, earlier)
        return has_moved and torch.equal(tokens[:, :-1], earlier[:, 1:])
    return torch.equal(tokens[:, :-1], earlier)
