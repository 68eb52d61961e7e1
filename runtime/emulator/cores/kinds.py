"""Find the kind of core that a device has."""

from neuronscope.runtime.emulator.cores.base import Core
from neuronscope.runtime.emulator.cores.gpu import GpuCore
from neuronscope.runtime.emulator.cores.neuron import NeuronCore
from neuronscope.runtime.emulator.cores.roofline import RooflineCore
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.kinds import CoreKind

_KINDS: dict[CoreKind, type[Core]] = {"neuron": NeuronCore, "gpu": GpuCore, "roofline": RooflineCore}


def core_of(device: Device) -> Core:
    return _KINDS[device.core_kind](device)
