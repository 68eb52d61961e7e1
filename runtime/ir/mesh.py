"""How a program's cores are arranged, and the kinds of exchange among them."""

from math import prod
from typing import Literal, NamedTuple, get_args

from neuronscope.traces.settings.options import Options

MeshAxis = Literal["tp", "ep", "pp", "dp"]
"""The axes run from the innermost out, so the ranks of `tp` are neighbouring cores. Each is named after its option."""
CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "send"]


class Group(NamedTuple):
    """The cores along one axis of the mesh."""

    ranks: int
    cores_apart: int = 1
    """Each member lies this many cores from the next. The cores between them belong to groups of their own."""


def group_along(axis: MeshAxis, options: Options) -> Group:
    """Outside the experts, layers are split over `ep` as well as `tp`, so a collective along `tp` spans both."""
    if axis == "tp":
        return Group(ranks=options.ranks)
    axes = get_args(MeshAxis)
    inner_axes = axes[: axes.index(axis)]
    return Group(ranks=getattr(options, axis), cores_apart=prod(getattr(options, name) for name in inner_axes))
