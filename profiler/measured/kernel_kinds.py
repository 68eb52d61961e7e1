"""Infer what a kernel does from its name, where no operator with known shapes launched it."""

import re
from functools import lru_cache
from typing import NamedTuple

from neuronscope.profiler.measured.counting import dtype_named
from neuronscope.traces.recordings import MULTIPLYING_KINDS

# The first match wins. Inductor names a kernel after all that it fuses, so its own prefixes come first.
_KINDS = (
    ("element-wise", r"^triton_(poi|for)_|elementwise_kernel|multi_tensor_apply"),
    ("reduction", r"^triton_(red|per|spl)_|splitk_?reduce|reduce_wgrad|reduce_segments|finalize_matmul"),
    ("copy", r"cache_(flash_)?kernel|and_cache|nchwtonhwc|nhwctonchw"),
    ("attention", r"attn|attention|fmha|flash_?(fwd|bwd)|sdpa|batch(de|pre)(code|fill)"),
    ("convolution", r"conv(?!er)|fprop|dgrad|wgrad|scudnn|winograd"),
    (
        "matmul",
        r"(?<!fb)gem[mv](?!a)|matmul|^cijk_|nvjet|marlin|wvsplitk|fused_moe_kernel|^triton_tem_|(\b|_)(add|b)?mm(\b|_)",
    ),
    ("normalization", r"(layer|batch|group|rms|instance)_?norm|\bbn_(fw|bw)|gammabeta|rowwisemoments"),
    ("softmax", r"softmax"),
    ("element-wise", r"elementwise|pointwise|rotary|rope(\b|_)|silu|gelu|relu|act_and_mul|dropout|quantize|adam|sgd"),
    ("lookup", r"embedding|gather|scatter|index|indices"),
    ("sort", r"sort|topk"),
    ("reduction", r"reduc|scan(\b|_|kernel|init)|pool(\b|_|ing|\dd)|(\b|_)sum(\b|_)|argmax"),
    ("copy", r"copy|permute|transpose|concat|memset|memcpy|fill(\b|_|func)|(\b|_)pad(\b|_)"),
)
_ONE_ROW = re.compile(r"gemv|wvsplitk|paged_attention|decode")
_TILE = re.compile(r"(?:_|_mt|tilesize)(\d{1,3})x(\d{1,3})(?!\d)")
_TWO_BYTES_OR_LESS = re.compile(r"f16|fp16|half|fp8|e4m3|fp4|_[bh][bh]s_|nvjet")
_NARROW_TILE = 32
"""A library takes a tile this narrow for a few rows, whose intensity is far under the ridge of any tensor core."""
_TEMPLATE_TYPE = re.compile(r"[<, ](float|double|c10::Half|c10::BFloat16|long|int|bool)[,>]|OpaqueType<(\d+)u?>")
_TYPE_OF_SIZE = {"1": "uint8", "2": "uint16", "4": "uint32", "8": "uint64"}


class Inference(NamedTuple):
    kind: str | None
    bound: str | None


@lru_cache(maxsize=2**14)
def short_kernel_name(name: str) -> str:
    """Return a kernel's name without its return type, template arguments and parameters."""
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    name = re.split(r"[<(]", name, maxsplit=1)[0].strip()
    return name[:80] or "kernel"


def _kind_of(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS if re.search(pattern, name)), None)


@lru_cache(maxsize=2**14)
def infer(name: str) -> Inference:
    """Infer a kernel's kind and bound. Its template's arguments are consulted only if its own name says nothing."""
    kind = _kind_of(short_kernel_name(name).lower()) or _kind_of(name.lower())
    if kind is None or (kind in MULTIPLYING_KINDS and not _has_few_rows(kind, name.lower())):
        return Inference(kind, None)
    return Inference(kind, "memory")


def _has_few_rows(kind: str, name: str) -> bool:
    """Say whether a name shows that a product has too few rows to reach a ridge. A wide tile proves nothing."""
    if _ONE_ROW.search(name):
        return True
    tile = _TILE.search(name)
    if kind != "matmul" or tile is None or not _TWO_BYTES_OR_LESS.search(name):
        return False
    return min(int(tile[1]), int(tile[2])) <= _NARROW_TILE


@lru_cache(maxsize=2**14)
def element_type_of(name: str) -> str | None:
    """Return the type that a kernel's template was made for. A copy knows only the size of its elements."""
    match = _TEMPLATE_TYPE.search(name.replace("(anonymous namespace)::", "").partition("(")[0])
    if match is None:
        return None
    return dtype_named(match[1]) if match[1] else _TYPE_OF_SIZE.get(match[2])
