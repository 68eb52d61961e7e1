"""The measured collectives on GPUs. They are timed by the emulator's model of links, without a program."""

import csv
from dataclasses import dataclass

from msgspec.structs import replace

from calibration.cases import Values, as_tables
from neuronscope.profiler.validation.measurements import GPU_COLLECTIVES
from neuronscope.runtime.emulator.kinds_of_work import collective_kind
from neuronscope.runtime.emulator.links import link_time
from neuronscope.runtime.emulator.timing import Collective
from neuronscope.runtime.hardware.catalog import constants_from, find_device
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.mesh import Group
from neuronscope.traces.units import NS_PER_US

_INSTANCES = {
    "NVIDIA A100-SXM4-80GB": "p4de.24xlarge",
    "NVIDIA H100 80GB HBM3": "p5.48xlarge",
    "NVIDIA L40S": "g6e.48xlarge",
}


@dataclass(frozen=True)
class CollectiveCase:
    device: Device
    collective: Collective
    measured_us: float

    def time_ratio(self, values: Values) -> float:
        device = replace(self.device, constants=constants_from(as_tables(values), self.device))
        return link_time(self.collective, device).total_ns / NS_PER_US / self.measured_us

    def shares(self, values: Values) -> dict[str, float]:
        return {collective_kind(self.collective.group): 1.0}


def load_collectives() -> list[CollectiveCase]:
    with GPU_COLLECTIVES.open(newline="") as file:
        return [
            CollectiveCase(
                device=find_device(_INSTANCES[row["chip"]]),
                collective=Collective(row["op"], int(row["bytes"]), Group(int(row["ranks"]))),
                measured_us=float(row["time_us"]),
            )
            for row in csv.DictReader(file)
        ]
