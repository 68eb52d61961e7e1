"""Find a checkpoint's quantization, and mark a model's weights with the formats that they ship in."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from neuronscope.runtime.frontends.models.checkpoints.layers import layers_of
from neuronscope.runtime.frontends.models.checkpoints.methods import METHODS, Entries
from neuronscope.runtime.frontends.models.checkpoints.scheme import Packing, Scheme
from neuronscope.runtime.frontends.models.model_files import read_model_json
from neuronscope.runtime.frontends.pytorch.provenance import Provenance, mark_model, mark_storage
from neuronscope.traces.errors import InputError, describe
from neuronscope.traces.notes import Note
from neuronscope.traces.units import format_count

_CONFIG_KEYS = ("quantization_config", "compression_config")
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
"""These methods may leave config.json as it was, and write their own file."""
_OTHER_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "bitsandbytes_4bit": "bitsandbytes",
    "bitsandbytes_8bit": "bitsandbytes",
}


@dataclass(frozen=True, slots=True)
class Quantized:
    """A pre-quantized checkpoint."""

    location: str
    method: str
    scheme: Scheme
    has_other_towers: bool
    is_text_only: bool
    """The scheme was found in the part of the configuration for text, and says nothing of the other parts."""

    def mark(self, model: Any) -> None:
        """Mark each packed weight of a model, so that any graph that reads it knows its format."""
        packed: Counter[Packing] = Counter()
        packed_bits: dict[Packing, float] = {}
        for weight, layer in layers_of(model, has_other_towers=self.has_other_towers):
            with _faults_explained(self.location):
                packing = self.scheme.packing_of(layer)
            if packing is None or (self.is_text_only and not layer.is_in_language_model):
                continue
            bits = packing.bits(layer.inputs, layer.outputs)
            mark_storage(weight, packing.format, bits)
            packed[packing] += weight.numel()
            packed_bits[packing] = packed_bits.get(packing, 0) + bits * weight.numel()
        parts = [
            f"{format_count(count)} parameters in {packing.describe()} ({packed_bits[packing] / count:.3g} bits each)"
            for packing, count in packed.most_common()
        ]
        spared = sum(weight.numel() for weight in model.parameters()) - packed.total()
        mark_model(model, Provenance((self._note(parts, spared),), self.scheme.cache_format))

    def _note(self, parts: list[str], spared: int) -> Note:
        if not parts and not self.scheme.cache_format:
            return Note.warning(
                f"the checkpoint is pre-quantized ({self.method}), but its configuration matches no layer, so all "
                "weights are counted at full size."
            )
        stored = f"{', '.join(parts)}, and {format_count(spared)} spared" if parts else "no weight is packed"
        sentences = [f"The checkpoint is pre-quantized ({self.method}): {stored}."]
        if parts:
            sentences.append("They are assumed to stay so on the device, and to be widened for each product.")
        if self.scheme.quantizes_activations:
            sentences.append("Its activations are quantized only with --quantize-activations.")
        if self.scheme.cache_format:
            sentences.append(f"It asks for a KV cache in {self.scheme.cache_format}, which --kv-dtype overrides.")
        return Note(" ".join([*sentences, *self.scheme.assumptions]))


def find_quantization(location: str, revision: str | None, config: Entries) -> Quantized | None:
    """Return the quantization of the model with these entries in its `config.json`, or in a file beside that."""
    return quantization_of(location, config) or quantization_of(
        location, config | {"quantization_config": _side_file(location, revision)}
    )


def quantization_of(location: str, config: Entries) -> Quantized | None:
    """Return the quantization that the entries of a `config.json` describe, or None if they describe none."""
    text_config = config.get("text_config") or {}
    own = _quantization_in(config)
    nested = _quantization_in(text_config)
    entries = own or nested
    if not entries:
        return None
    with _faults_explained(location):
        method = _method_of(entries)
        if method not in METHODS:
            named = f"with the method '{method}', which is not modelled" if method else "but names no quant_method"
            raise InputError(
                f"{location} is pre-quantized {named}. The known methods are {', '.join(METHODS)}. Name the model "
                "that it was made from, and pass --quantize."
            )
        defaults = {"expert_dtype": config.get("expert_dtype")}
        scheme = METHODS[method](defaults | entries | {"quant_method": method})
    return Quantized(location, method, scheme, bool(text_config), is_text_only=bool(nested and not own))


def _quantization_in(config: Entries) -> Any:
    return next((config[key] for key in _CONFIG_KEYS if config.get(key)), None)


def _side_file(location: str, revision: str | None) -> Entries | None:
    for filename, method in _SIDE_FILES.items():
        if entries := read_model_json(location, filename, revision):
            return {"quant_method": method} | entries
    return None


def _method_of(entries: Entries) -> str:
    """Return `quant_method`. Early bitsandbytes and ModelOpt leave it out, and are known by their keys."""
    method = str(entries.get("quant_method") or "").lower()
    if not method and (entries.get("load_in_4bit") or entries.get("load_in_8bit")):
        return "bitsandbytes"
    if not method and "quant_algo" in entries:
        return "modelopt"
    return _OTHER_SPELLINGS.get(method, method)


@contextmanager
def _faults_explained(location: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else describe(error)
        raise InputError(
            f"Cannot use the quantization_config of {location} ({cause}). Mend it, or name the model that it was "
            "made from and pass --quantize."
        ) from error
