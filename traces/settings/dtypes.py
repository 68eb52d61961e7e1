"""Element types, by the names that Neuron's tools use."""

from neuronscope.traces.errors import unknown_name

# Each type has its size in bytes, and PyTorch's name for the type that holds it.
_TYPES = {
    "fp64": (8, "float64"),
    "fp32": (4, "float32"),
    "tf32": (4, "float32"),
    "bf16": (2, "bfloat16"),
    "fp16": (2, "float16"),
    "fp8_e4m3": (1, "float8_e4m3fn"),
    "fp8_e5m2": (1, "float8_e5m2"),
    "fp8_e4m3fnuz": (1, "float8_e4m3fnuz"),
    "fp8_e5m2fnuz": (1, "float8_e5m2fnuz"),
    "fp8_e8m0": (1, "float8_e8m0fnu"),
    "mxfp8": (1, "float8_e4m3fn"),
    "complex64": (8, "complex64"),
    "complex128": (16, "complex128"),
    "bool": (1, "bool"),
    "int8": (1, "int8"),
    "int16": (2, "int16"),
    "int32": (4, "int32"),
    "int64": (8, "int64"),
    "uint8": (1, "uint8"),
    "uint16": (2, "uint16"),
    "uint32": (4, "uint32"),
    "uint64": (8, "uint64"),
}
SIZE_BYTES = {name: size for name, (size, _) in _TYPES.items()}
TORCH_NAMES = {name: torch_name for name, (_, torch_name) in _TYPES.items()}
LARGEST = {"fp32": 3.4028234663852886e38, "bf16": 3.3895313892515355e38, "fp16": 65504.0}
NARROW_FLOATS = frozenset(("tf32", "bf16", "fp16", "fp8_e4m3", "fp8_e5m2", "fp8_e4m3fnuz", "fp8_e5m2fnuz"))
FLOATS = NARROW_FLOATS | {"fp64", "fp32"}

OWN_NAMES = {torch_name: name for name, torch_name in reversed(TORCH_NAMES.items())}
"""This maps PyTorch's names to ours. Where one PyTorch type holds two of ours, the first in the table wins."""
_SPELLINGS = OWN_NAMES | {
    "float": "fp32",
    "f32": "fp32",
    "half": "fp16",
    "f16": "fp16",
    "double": "fp64",
    "fp8": "fp8_e4m3",
}


def canonical_dtype(text: object) -> str:
    """Return our name for a type that is spelled as `BF16`, `bfloat16`, `torch.bfloat16` and so on."""
    name = str(text).strip().lower().removeprefix("torch.").replace("-", "_")
    return _SPELLINGS.get(name, name)


def parse_dtype(text: object, allowed: tuple[str, ...], what: str = "dtype") -> str:
    name = canonical_dtype(text)
    if name not in allowed:
        raise unknown_name(what, str(text), allowed)
    return name
