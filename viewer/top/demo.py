"""Start the workloads of `neuron-top --demo`, and stop them afterwards."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

WORKLOADS = ("vision", "streaming-tp4", "slow-loader")


@contextmanager
def demo_running() -> Iterator[None]:
    """Run each workload in a process of its own, until the block ends."""
    with ExitStack() as stack:
        for name in WORKLOADS:
            child = stack.enter_context(_start_workload(name))
            stack.callback(child.kill)
        yield


def _start_workload(name: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "neuronscope.profiler.recording.demo_workloads", name],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"NEURON_PROCESS_TAG": name, "OMP_NUM_THREADS": "1"},
    )
