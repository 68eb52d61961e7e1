"""Several graphs that share the cores, and run one after another to make one result."""

from msgspec import Struct

from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.schema import Diffusion


class Link(Struct, frozen=True):
    """One graph of a chain."""

    graph: Graph
    component: str
    """Graphs of one component, at different shapes, share its weights."""
    copies: int = 1
    """This many groups of cores run the graph at once, each on its part of the batch."""


class Chain(Struct, frozen=True):
    """The programs of a diffusion pipeline, with the order of their calls."""

    links: tuple[Link, ...]
    calls: tuple[int, ...]
    """Each call runs the link at this position."""
    diffusion: Diffusion

    @property
    def copies(self) -> int:
        """One replica of the chain takes this many groups of cores."""
        return max(link.copies for link in self.links)

    @property
    def weights(self) -> Graph:
        """Return a graph that does nothing, but has the buffers of each component, for judging their size."""
        by_component = {link.component: link.graph.buffers for link in self.links}
        buffers = tuple(buffer for buffers in by_component.values() for buffer in buffers)
        return Graph(self.diffusion.model, buffers, nodes=(), inputs=(), outputs=())
