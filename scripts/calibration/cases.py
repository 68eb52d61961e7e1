"""The reference measurements, each with its compiled program."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from neuronscope.profiler.validation.measurements import Measurement, read_measurements
from neuronscope.profiler.validation.predict import Prediction, prediction_of, programs_for, time_ms
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import Execution, program_work, schedule_execution
from neuronscope.runtime.emulator.kinds_of_work import shares_by_kind
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.hardware.catalog import constants_from
from neuronscope.runtime.hardware.device import Device
from neuronscope.viewer.cli.row_arguments import parse_row_arguments

Values = dict[tuple[str, str], float]
"""The fitted values are keyed by their table in calibrated.toml (a generation or a chip), and then by name."""

_SAME_MODEL = {"roberta-base": "bert-base"}
"""These have the same layers, so either would give the other away."""
_SAME_ARCHITECTURE = {
    "roberta": "bert",
    "distilbert": "bert",
    "vit": "bert",
    "mistral": "llama",
    "ernie4_5": "llama",
    "qwen3": "qwen2",
    "biogpt": "opt",
    "persimmon": "gpt_neox",
}
"""A `model_type` on the left is built of the same blocks as that on the right, and says little new about it."""


@dataclass(frozen=True)
class Case:
    """A measurement, with its compiled program and the work that does not depend on the constants."""

    row: Measurement
    program: Program
    works: list[list[KernelWork]]

    @property
    def device(self) -> Device:
        return self.program.device

    @property
    def generation(self) -> str:
        return self.program.device.generation or ""

    @property
    def _model_path(self) -> Path:
        return self.row.file.parent / self.row.args.split()[0]

    @property
    def model(self) -> str:
        name = self._model_path.name.rpartition(":")[2]
        return _SAME_MODEL.get(name, name)

    @cached_property
    def architecture(self) -> str:
        """Name the model's family of architectures. All the models of one Python file are one family."""
        if not self._model_path.is_dir():
            return self._model_path.name.partition(".py")[0]
        model_type = json.loads((self._model_path / "config.json").read_text())["model_type"]
        return _SAME_ARCHITECTURE.get(model_type, model_type)

    def _execution(self, values: Values) -> Execution:
        constants = constants_from(as_tables(values), self.device)
        return schedule_execution(self.program, self.works, replace(self.program.device, constants=constants))

    def time_ratio(self, values: Values) -> float:
        """Return predicted over measured time, with these values for the constants."""
        return time_ms(self._execution(values), self.row.metric) / self.row.measured_ms

    def predict(self, values: Values) -> Prediction:
        return prediction_of(self.row, self.program, self.works, self._execution(values))

    def shares(self, values: Values) -> dict[str, float]:
        execution = self._execution(values)
        if self.row.metric == "device":
            execution = execution.without_host
        return shares_by_kind(self.program, self.works, execution)


def as_tables(values: Values) -> dict[str, dict[str, float]]:
    tables: dict[str, dict[str, float]] = {}
    for (table, name), value in values.items():
        tables.setdefault(table, {})[name] = value
    return tables


def load_cases(paths: Sequence[Path]) -> list[Case]:
    rows = [row for path in paths for row in read_measurements(path)]
    programs = dict(programs_for(rows, parse_row_arguments, lambda step: print(step, end="\r", flush=True)))
    return [Case(row, programs[index], program_work(programs[index])) for index, row in enumerate(rows)]
