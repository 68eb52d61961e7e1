"""The core of a device file: every operator runs at the peak rate, with no tiles and no instruction costs."""

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.emulator.cores.base import Core
from neuronscope.runtime.emulator.timing import EngineStep
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops.work import computed_share, is_multiplication
from neuronscope.traces.units import NS_PER_S


class RooflineCore(Core):
    """A core with one peak rate for matmuls and another for all other arithmetic."""

    def engine_steps(self, kernel: Kernel, graph: Graph) -> tuple[EngineStep, ...]:
        engine_steps = []
        for position, operator in enumerate(kernel):
            for step in operator.work.steps:
                if not step.flops:
                    continue
                engine = "tensor" if is_multiplication(step) else "vector"
                flops = round(step.flops * computed_share(operator.work.causal))
                ideal_ns = flops / self.device.peak_flops_per_s(engine, step.dtype) * NS_PER_S
                padded_flops = flops if engine == "tensor" else 0
                engine_steps.append(EngineStep(position, engine, ideal_ns, step.dtype, flops, padded_flops))
        return tuple(engine_steps)
