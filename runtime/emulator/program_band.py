"""Give an emulated program its error band, or the reason that it has none."""

from collections.abc import Sequence

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import Execution
from neuronscope.runtime.emulator.kinds_of_work import shares_by_kind
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.hardware.error_band import error_band


def program_band(
    program: Program, works: Sequence[Sequence[KernelWork]], execution: Execution
) -> tuple[float | None, str]:
    """Return the relative error to expect and what it rests on, or else None and the reason that there is none."""
    reason = _why_unlike_any_measurement(program)
    if reason:
        return None, reason
    return error_band(
        program.device, shares_by_kind(program, works, execution), is_training=program.graph.workload.phase == "train"
    )


def _why_unlike_any_measurement(program: Program) -> str | None:
    options = program.options
    operators = [counted for stage in program.stages for kernel in stage.kernels for counted in kernel]
    if not operators:
        return "the program is empty: no operator runs on the device"
    if program.device.core_kind == "roofline":
        return "a device file gives a plain roofline, which real hardware does not reach"
    if any(node.host_reason or node.declared for node in program.graph.nodes):
        return "no measured model had custom operators, or operators on the host"
    if not all(counted.work.modelled for counted in operators):
        return "the time of its unmodelled operators is unknown"
    is_gpu = program.device.core_kind == "gpu"
    is_training = program.graph.workload.phase == "train"
    if is_training and is_gpu:
        return "no training step on a GPU was compared with hardware"
    if options.zero == 3 and options.dp > 1:
        return "no training step with --zero 3 was measured"
    if is_training and options.ranks > program.device.node_cores:
        return "no training step with --tp across nodes was measured"
    if not is_training and (options.pp > 1 or options.microbatches > 1):
        return "no pipeline of GPUs was measured" if is_gpu else "only one pipeline was measured, on Inf1"
    if not (options.fusion and options.overlap):
        return "nothing was measured without fusion or overlap"
    return None
