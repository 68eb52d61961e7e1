"""Start the workloads of `neuron-top --demo`, and stop them afterwards."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

WORKLOADS = ("vision", "streaming-tp4", "slow-loader")


@contextmanager
def demo_running() -> Iterator[None]:
    with ExitStack() as stack:
        for name in WORKLOADS:
            command = [sys.executable, "-P", "-m", "neuronscope.profiler.recording.demo_workloads", name]
            settings = os.environ | {"NEURON_PROCESS_TAG": name, "OMP_NUM_THREADS": "1"}
            quiet = subprocess.DEVNULL
            child = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=settings)
            )
            stack.callback(child.kill)
        yield
