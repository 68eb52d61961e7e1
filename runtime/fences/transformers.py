"""Every use of a private API of transformers, so that an upgrade has one file to check."""

from collections.abc import Callable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def model_from_config(model_class: Any, config: Any, dtype: Any) -> Any:
    """Build a model of a concrete class without reading weights. Only the Auto classes have a public way to do so."""
    return model_class._from_config(config, dtype=dtype)


def modules_kept_wide(model: Any) -> list[str]:
    """Return the modules that a model's class keeps out of any quantizing. diffusers has only the first list."""
    return [*(model._keep_in_fp32_modules or ()), *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]


def checkpoint_namer(model: Any) -> Callable[[str], str]:
    """Make a function from a parameter's name to its name in published checkpoints, which transformers renames."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    inverses = [conversion.reverse_transform() for conversion in reversed(conversions)]
    renamings = [inverse for inverse in inverses if isinstance(inverse, WeightRenaming)]
    converters = [inverse for inverse in inverses if isinstance(inverse, WeightConverter)]
    return lambda name: rename_source_key(name, renamings, converters, reverse=True)[0]


def uses_flex_attention(config: Any) -> bool:
    return bool(config._attn_implementation == "flex_attention")
