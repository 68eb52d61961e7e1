"""Read the `quantization_config` of each method. The keys and defaults are those of transformers and of each tool."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from neuronscope.runtime.frontends.models.checkpoints.module_lists import exactly, listed, within
from neuronscope.runtime.frontends.models.checkpoints.scheme import Layer, Packing, Scheme

Entries = dict[str, Any]

_FP8_BY_TENSOR = Packing("fp", 8, 32, outputs=None)
_FP8_BY_CHANNEL = Packing("fp", 8, 32)
_FP8_BY_BLOCK = Packing("fp", 8, 32, group=128, outputs=128)
_INT8_BY_CHANNEL = Packing("int", 8, 32)
_MXFP8 = Packing("fp", 8, 8, group=32)
_MXFP4 = Packing("fp", 4, 8, group=32)
_NVFP4 = Packing("fp", 4, 8, group=16)

_SPARING_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")


def _all_but_spared(entries: Entries, packing: Packing, **facts: Any) -> Scheme:
    """Make the scheme that packs all hidden layers alike, except those that the configuration lists."""
    is_spared = within(listed(entries, *_SPARING_KEYS))
    return Scheme(packing_of=lambda layer: packing if layer.is_hidden and not is_spared(layer) else None, **facts)


def _group(size: Any) -> int | None:
    """Tools write -1 for a group that is a whole channel."""
    return None if size in (None, -1, 0) else size


def _cache_format(scheme: Any) -> str | None:
    """Read a scheme for the KV cache. It is a word, such as `FP8` or `static`, or gives the type and the bits."""
    if not scheme or str(scheme).lower() in ("none", "auto"):
        return None
    if isinstance(scheme, str):
        words = {"fp8": "fp8", "static": "fp8", "dynamic": "fp8", "int8": "int8", "nvfp4": _NVFP4.format}
        if scheme.lower() not in words:
            raise ValueError(f"a KV cache in {scheme} is not modelled")
        return words[scheme.lower()]
    kind: Literal["int", "fp"] = "int" if scheme.get("type", "int") == "int" else "fp"
    return Packing(kind, scheme.get("num_bits", 8), 16, _group(scheme.get("group_size"))).format


def _fp8(entries: Entries) -> Scheme:
    is_microscaled = entries["quant_method"] == "mxfp8"
    packing = _MXFP8 if is_microscaled else _FP8_BY_TENSOR
    if entries.get("weight_block_size"):
        outputs, inputs = entries["weight_block_size"]
        has_byte_scales = is_microscaled or entries.get("scale_fmt") == "ue8m0"
        packing = Packing("fp", 8, 8 if has_byte_scales else 32, group=inputs, outputs=outputs)
    is_spared = within(listed(entries, *_SPARING_KEYS))
    is_added = within(listed(entries, "modules_to_convert"))

    def packing_of(layer: Layer) -> Packing | None:
        if is_spared(layer):
            return None
        if layer.role == "experts" and entries.get("expert_dtype") == "fp4":
            return _MXFP4
        return packing if layer.is_hidden or is_added(layer) else None

    cache_format = _cache_format(entries.get("kv_cache_scheme"))
    return Scheme(packing_of=packing_of, cache_format=cache_format, quantizes_activations=True)


def _mxfp4(entries: Entries) -> Scheme:
    """In a model with experts, transformers packs only those."""
    packing_of = _all_but_spared(entries, _MXFP4).packing_of
    return Scheme(
        packing_of=lambda layer: packing_of(layer) if layer.role == "experts" or layer.is_in_dense_model else None
    )


def _in_blocks(entries: Entries) -> Callable[[Layer], bool]:
    """Match what tools that calibrate on text quantize: the layers of the language model's repeated blocks."""
    blocks = [name for names in listed(entries, "block_name_to_quantize") for name in names.split(",")]
    steps = entries.get("modules_in_block_to_quantize") or []
    chosen = [name for step in steps for name in step]
    is_in_named_block, is_chosen = within(blocks), within(chosen)
    is_spared = within(listed(entries, *_SPARING_KEYS))

    def matches(layer: Layer) -> bool:
        if layer.role == "head":
            return bool(entries.get("lm_head"))
        if not layer.is_hidden or is_spared(layer) or (chosen and not is_chosen(layer)):
            return False
        if blocks:
            return is_in_named_block(layer)
        return layer.is_in_language_model and any(name.isdigit() for name in layer.names[0].split("."))

    return matches


def _gptq(entries: Entries) -> Scheme:
    """A checkpoint holds zero points and each input's group, even if it is symmetric and in order."""
    is_quantized = _in_blocks(entries)
    # GPTQModel's `dynamic` maps a regex to other settings, or with `-:` before it spares what it matches.
    exceptions = [
        (re.compile(pattern.removeprefix("-:").removeprefix("+:")), None if pattern.startswith("-:") else changes)
        for pattern, changes in (entries.get("dynamic") or {}).items()
    ]

    def packing_of(layer: Layer) -> Packing | None:
        changes: Entries | None = next((found for regex, found in exceptions if any(map(regex.match, layer.names))), {})
        if changes is None or not is_quantized(layer):
            return None
        own = entries | changes
        return Packing("int", own["bits"], 16, _group(own.get("group_size", 128)), zero_bits=own["bits"], index_bits=32)

    reordered = ("Reordering the inputs for desc_act is not timed.",) if entries.get("desc_act") else ()
    return Scheme(packing_of=packing_of, assumptions=reordered)


def _awq(entries: Entries) -> Scheme:
    bits: Any = entries.get("bits", entries.get("w_bit", 4))
    group = _group(entries.get("group_size", entries.get("q_group_size", 128)))
    packing = Packing("int", bits, 16, group, zero_bits=bits if entries.get("zero_point", True) else 0)
    is_quantized = _in_blocks(entries)
    return Scheme(packing_of=lambda layer: packing if is_quantized(layer) else None)


def _auto_round(entries: Entries) -> Scheme:
    is_quantized = _in_blocks(entries)
    exceptions = [(within([pattern]), changes) for pattern, changes in (entries.get("extra_config") or {}).items()]

    def packing_of(layer: Layer) -> Packing | None:
        changes: Entries = next((found for matches, found in exceptions if matches(layer)), {})
        own = entries | changes
        if own["bits"] >= 16 or not (changes or is_quantized(layer)):
            return None
        group = _group(own.get("group_size", 128))
        if "fp" in own.get("data_type", "int"):
            return Packing("fp", own["bits"], 8 if group in (16, 32) else 32, group)
        return Packing("int", own["bits"], 16, group, zero_bits=own["bits"])

    return Scheme(packing_of=packing_of)


def _bitsandbytes(entries: Entries) -> Scheme:
    if entries.get("load_in_4bit") or entries.get("_load_in_4bit"):
        # Double quantization stores each scale in 8 bits, with an FP32 scale for every 256 of them.
        scale_bits = 8 + 32 / 256 if entries.get("bnb_4bit_use_double_quant") else 32
        packing = Packing("nf" if entries.get("bnb_4bit_quant_type") == "nf4" else "fp", 4, scale_bits, group=64)
        assumption = "Looking a 4-bit code up in its table is timed as a cast."
    elif entries.get("load_in_8bit") or entries.get("_load_in_8bit"):
        packing = _INT8_BY_CHANNEL
        assumption = "The separate product for outlying features is not timed."
    else:
        raise ValueError("it sets neither load_in_4bit nor load_in_8bit")
    is_spared = within(listed(entries, *_SPARING_KEYS))
    # A list of the user's own replaces the default one, which names the head.
    packs_head = entries.get("llm_int8_skip_modules") is not None

    def packing_of(layer: Layer) -> Packing | None:
        is_candidate = layer.is_hidden or (layer.role == "head" and packs_head)
        return packing if is_candidate and not is_spared(layer) else None

    return Scheme(packing_of=packing_of, assumptions=(assumption,))


def _compressed_packing(weights: Entries | None) -> Packing | None:
    """Read the `weights` of one group of compressed-tensors. Scales have the model's 16 bits, unless they are bytes."""
    if not weights or weights.get("num_bits", 8) >= 16:
        return None
    bits = weights.get("num_bits", 8)
    group = _group(weights.get("group_size"))
    zero_bits = 0 if weights.get("symmetric", True) else bits
    if weights.get("type", "int") == "int":
        packing = Packing("int", bits, 16, zero_bits=zero_bits)
    else:
        has_byte_scales = group == 32 or (bits == 4 and group == 16)
        packing = Packing("fp", bits, 8 if has_byte_scales else 16, zero_bits=zero_bits)
    if scale_bits := re.search(r"\d+", str(weights.get("scale_dtype"))):
        packing = replace(packing, scale_bits=int(scale_bits[0]))

    default_strategy = "group" if group else "channel" if weights.get("group_size") == -1 else "tensor"
    match weights.get("strategy") or default_strategy:
        case "tensor":
            return replace(packing, outputs=None)
        case "channel":
            return packing
        case "group" | "tensor_group":
            is_reordered = weights.get("actorder") in (True, "group", "dynamic")
            return replace(packing, group=group, index_bits=32 if is_reordered else 0)
        case "block":
            block = weights["block_structure"]
            outputs, inputs = map(int, block.split("x")) if isinstance(block, str) else block
            return replace(packing, group=inputs, outputs=outputs)
        case strategy:
            raise ValueError(f"the strategy '{strategy}' is not modelled for weights")


def _compressed_tensors(entries: Entries) -> Scheme:
    entries = entries | (entries.get("quantization_config") or {})  # Early versions nest it.
    groups = list((entries.get("config_groups") or {}).values())
    is_ignored = exactly(listed(entries, "ignore"))
    # A module's own path outranks a regex, and that outranks its class.
    ranked: list[tuple[int, Callable[[Layer], bool], Packing | None]] = []
    for group in groups:
        targets = listed(group, "targets")
        regexes = {target for target in targets if target.startswith("re:")}
        classes = {target for target in targets if target[:1].isupper() and "." not in target}
        for rank, chosen in enumerate((set(targets) - regexes - classes, regexes, classes)):
            ranked.append((rank, exactly(chosen), _compressed_packing(group.get("weights"))))
    ranked.sort(key=lambda rule: rule[0])

    def packing_of(layer: Layer) -> Packing | None:
        if is_ignored(layer):
            return None
        return next((packing for _, matches, packing in ranked if matches(layer)), None)

    assumptions = []
    if entries.get("sparsity_config"):
        assumptions.append("Its sparsity is not modelled: zeros are stored and multiplied.")
    if entries.get("transform_config"):
        assumptions.append("The rotations of its transform_config are not timed.")
    return Scheme(
        packing_of=packing_of,
        cache_format=_cache_format(entries.get("kv_cache_scheme")),
        quantizes_activations=any(group.get("input_activations") for group in groups),
        assumptions=tuple(assumptions),
    )


_MODELOPT_ALGORITHMS = {
    "FP8": _FP8_BY_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_BY_CHANNEL,
    "FP8_PB_WO": _FP8_BY_BLOCK,
    "MXFP8": _MXFP8,
    "MXFP4": _MXFP4,
    "NVFP4": _NVFP4,
    "NVFP4_AWQ": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "W4A16_AWQ": Packing("int", 4, 32, group=128),
    "W4A8_AWQ": Packing("int", 4, 32, group=128),
    "W8A8_SQ_PER_CHANNEL": _INT8_BY_CHANNEL,
    "W8A16": _INT8_BY_CHANNEL,
}


def _modelopt_packing(entries: Entries) -> Packing:
    algorithm = str(entries["quant_algo"]).upper()
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise ValueError(f"its quant_algo {algorithm} is not one of {', '.join(_MODELOPT_ALGORITHMS)}")
    packing = _MODELOPT_ALGORITHMS[algorithm]
    if packing.group and entries.get("group_size"):
        return replace(packing, group=entries["group_size"])
    return packing


def _modelopt(entries: Entries) -> Scheme:
    entries = entries | (entries.get("quantization") or {})
    facts: Entries = {
        "cache_format": _cache_format(entries.get("kv_cache_scheme") or entries.get("kv_cache_quant_algo")),
        "quantizes_activations": not re.search("A16|_WO", str(entries["quant_algo"]).upper()),
    }
    if entries["quant_algo"] != "MIXED_PRECISION":
        return _all_but_spared(entries, _modelopt_packing(entries), **facts)
    names_by_packing: dict[Packing, list[str]] = {}
    for name, own in entries["quantized_layers"].items():
        names_by_packing.setdefault(_modelopt_packing(own), []).append(name)
    rules = [(within(names), packing) for packing, names in names_by_packing.items()]
    return Scheme(packing_of=lambda layer: next((found for matches, found in rules if matches(layer)), None), **facts)


METHODS: dict[str, Callable[[Entries], Scheme]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "fbgemm_fp8": lambda entries: _all_but_spared(entries, _FP8_BY_CHANNEL, quantizes_activations=True),
    "mxfp4": _mxfp4,
    "nvfp4": lambda entries: _all_but_spared(entries, _NVFP4, quantizes_activations=True),
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "eetq": lambda entries: _all_but_spared(entries, Packing("int", 8, 16)),
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
"""Each function reads the configuration whose `quant_method` has this value."""
