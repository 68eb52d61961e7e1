"""Tell the user how much arithmetic a sharded program wastes, and why."""

from collections import defaultdict
from collections.abc import Iterable

from neuronscope.runtime.compiler.shard.cut import Cut
from neuronscope.runtime.ir.graph import Copies, Node
from neuronscope.runtime.ops import work_of
from neuronscope.traces.notes import Note
from neuronscope.traces.units import format_share

MIN_WASTED_SHARE = 0.001


def waste_notes(nodes: Iterable[Node], head_cuts: Iterable[Cut], ranks: int, ep: int, copies: Copies) -> list[Note]:
    """Return a note if padding, copied heads or unsplit layers waste a noticeable share of the matmul FLOPs."""
    causes = []
    for cut in sorted(head_cuts, key=lambda cut: (cut.units, cut.size)):
        if cut.unique_share < 1:
            causes.append(f"{cut.units} query heads are padded to {cut.size * ranks}")
        if cut.groups and cut.groups.unique_share < 1:
            causes.append(f"{cut.groups.units} KV heads are replicated to {cut.groups.size * ranks}")
    flops_by_share: dict[float, int] = defaultdict(int)
    for node in nodes:
        flops_by_share[node.unique_share] += work_of(node).model_flops * copies(node)
    if any(flops and share <= 1 / ranks for share, flops in flops_by_share.items()):
        causes.append("layers that cannot be split run on every rank")

    total_flops = sum(flops_by_share.values())
    unique_flops = sum(flops * share for share, flops in flops_by_share.items())
    wasted_share = 1 - unique_flops / max(total_flops, 1)
    if not causes or wasted_share < MIN_WASTED_SHARE:
        return []
    flags = f"--tp {ranks}" if ep == 1 else f"--tp {ranks // ep} --ep {ep}"
    return [
        Note(
            f"With {flags}, {' and '.join(causes)}, which wastes {format_share(wasted_share)} of the matmul arithmetic."
        )
    ]
