"""Copies of one traced module, which a script has put on different cores."""

import threading
from collections.abc import Iterable

from msgspec.structs import replace

from neuronscope.profiler.advice.trials import Advised
from neuronscope.profiler.running.estimate import estimate


class Copies(Advised):
    """The one program that all the copies run. It has a replica wherever one of them has been called."""

    def __init__(self, first: Advised) -> None:
        super().__init__(first.graph, first.program, first.trace)
        self._cores: set[int] = set()
        self._lock = threading.Lock()

    def add(self, cores: Iterable[int]) -> None:
        """Take a copy's cores. With `--tp` or `--pp`, each number stands for the group of cores of one replica."""
        with self._lock:
            self._cores.update(cores)
            if len(self._cores) > self.program.options.dp:
                self.program, self.trace = estimate(self.graph, replace(self.program.options, dp=len(self._cores)))
                vars(self).pop("advised_trace", None)  # That advice was for fewer replicas.
