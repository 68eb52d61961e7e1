"""Convert between the whole cache that the executor's caller has and the heads that each rank keeps."""

from neuronscope.runtime.compiler.shard.bands import window_of
from neuronscope.runtime.compiler.shard.replacements import Replacements
from neuronscope.runtime.compiler.shard.slicer import Slicer
from neuronscope.runtime.ir.graph import Argument, Node


class SplitCaches:
    """The nodes that run before and after a sharded graph, in the executor only."""

    def __init__(self, replacements: Replacements) -> None:
        self._replacements = replacements
        self.before: list[Node] = []
        self.after: list[Node] = []

    def keep_split(self, slicer: Slicer) -> None:
        """On the device each rank keeps its own heads. The executor's caller has the whole cache, so it converts."""
        flow = self._replacements.flow
        for buffer, regions in slicer.regions.items():
            if flow.buffers[buffer].kind != "cache":
                continue
            layout = flow.layouts[buffer]
            is_input = buffer in flow.input_caches
            parts = []
            for region in sorted(regions, key=lambda region: region.band):
                window = window_of(layout, region.band)
                assert window is not None  # The slicer cuts a cache only along an axis of its layout.
                part, piece = window.of(layout, window.axis), slicer.part_of(layout, window, region)
                where = region.cut.arguments(window.axis, window.length)
                if is_input:
                    self.before.append(
                        Node("neuronscope.take", {"self": part, **where}, (piece,), traits=("executor",))
                    )
                parts.append(self._replacements.new_view_like(part))
                self.after.append(
                    Node("neuronscope.all_gather", {"self": piece, **where}, (parts[-1],), traits=("executor",))
                )
            joined = self._replacements.new_view_like(layout) if is_input else layout
            arguments: dict[str, Argument] = {"tensors": tuple(parts), "dim": where["axis"]}
            self.after.append(Node("aten.cat", arguments, (joined,), traits=("executor",)))
            if is_input:
                self.after.append(
                    Node("aten.copy_", {"self": layout, "src": joined}, mutates=("self",), traits=("executor",))
                )
