"""List the weights of a model that a checkpoint could have quantized, under the names that it would know them by."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from neuronscope.runtime.fences.transformers import checkpoint_namer, modules_kept_wide
from neuronscope.runtime.frontends.models.checkpoints.module_lists import within
from neuronscope.runtime.frontends.models.checkpoints.scheme import Layer

_WRAPPERS = re.compile(r"^((model|language_model)\.)+")
_LANGUAGE_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def layers_of(model: Any, *, has_other_towers: bool) -> Iterator[tuple[torch.Tensor, Layer]]:
    """Yield the weights of linear layers, experts and embeddings. No tool packs routers, or a head that is tied.

    With `has_other_towers`, the checkpoint holds more than a language model, although `model` may be only that.
    """
    name_in_checkpoint: Callable[[str], str] = str
    language_modules = set(model.modules())
    heads = set()
    if isinstance(model, transformers.PreTrainedModel):  # A model of diffusers has no towers, and no other names.
        name_in_checkpoint = checkpoint_namer(model)
        language_modules = _language_modules(model)
        heads = _heads(model)
    is_kept_wide = within(modules_kept_wide(model))
    is_dense = not any(map(_holds_experts, model.modules()))
    tied = _tied_to_embeddings(model)
    for path, module in model.named_modules():
        if _is_router(model, path):
            continue
        for name, weight in module.named_parameters(recurse=False):
            role = _role(module, name, weight, is_head=module in heads)
            if role is None or id(weight) in tied or not weight.numel():
                continue
            is_in_language_model = module in language_modules or role == "head"
            saved_path = name_in_checkpoint(f"{path}.{name}").removesuffix(".weight").replace("*", "0")
            paths = [path, saved_path, *(_expert_paths(path, name) if role == "experts" else ())]
            prefixes = ("model.", "", *(_LANGUAGE_PREFIXES if has_other_towers and is_in_language_model else ()))
            paths += [prefix + _WRAPPERS.sub("", known) for known in paths for prefix in prefixes]
            inputs, outputs = _sides(module, name, weight, model)
            names = tuple(dict.fromkeys(paths))
            layer = Layer(names, type(module).__name__, role, inputs, outputs, is_in_language_model, is_dense)
            if not is_kept_wide(layer):
                yield weight, layer


def _role(
    module: torch.nn.Module, name: str, weight: torch.Tensor, *, is_head: bool
) -> Literal["linear", "experts", "head", "embedding"] | None:
    if weight.dim() < 2 or "bias" in name:
        return None
    if isinstance(module, torch.nn.Embedding):
        return "embedding"
    if isinstance(module, torch.nn.Linear | Conv1D):
        return "head" if is_head else "linear"
    return "experts" if _holds_experts(module) else None


def _holds_experts(module: torch.nn.Module) -> bool:
    return "Expert" in type(module).__name__


def _sides(module: torch.nn.Module, name: str, weight: torch.Tensor, model: Any) -> tuple[int, int]:
    """Return the inputs and the outputs of a weight, or of one expert's."""
    rows, columns = weight.shape[-2:]
    inputs_come_first = getattr(module, "is_transposed", isinstance(module, Conv1D))
    if weight.dim() > 2 and not hasattr(module, "is_transposed") and name != "weight":
        hidden_size = getattr(model.config.get_text_config(), "hidden_size", None)
        inputs_come_first = (columns if "down" in name else rows) == hidden_size
    return (rows, columns) if inputs_come_first else (columns, rows)


def _expert_paths(path: str, name: str) -> list[str]:
    """Tools split fused experts into a linear layer for each projection of each expert. The first stands for all."""
    projections = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    return [f"{path}.{name}", *(f"{path}.0.{projection}" for projection in projections)]


def _is_router(model: Any, path: str) -> bool:
    """Tell whether a module is, or is part of, a gate that has experts beside it."""
    names = path.split(".")
    for depth, name in enumerate(names):
        if name in _ROUTER_NAMES:
            siblings = model.get_submodule(".".join(names[:depth])).named_children()
            if any("expert" in f"{own}{type(sibling).__name__}".lower() for own, sibling in siblings):
                return True
    return False


def _heads(model: Any) -> set[torch.nn.Module]:
    """Return the layer that gives the logits. In a classifier it is the last one, outside the base model."""
    head = model.get_output_embeddings()
    if head is not None:
        return {head}
    base = set(model.base_model.modules())
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return {module for module in linears[-1:] if module not in base}


def _tied_to_embeddings(model: Any) -> set[int]:
    uses = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    tables = [id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    return {table for table in tables if uses[table] > 1}


def _language_modules(model: Any) -> set[torch.nn.Module]:
    """Return the modules that are built from the configuration's part for text, which may be all of it."""
    text_class = type(model.config.get_text_config())
    for module in model.modules():
        if type(getattr(module, "config", None)) is text_class:
            return set(module.modules())
    return set(model.modules())
