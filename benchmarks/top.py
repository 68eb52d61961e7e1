"""What `neuron-top` and publishing cost, each beside the time that it is a part of."""

import os
import pty
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

os.environ["NEURONSCOPE_LIVE_DIR"] = tempfile.mkdtemp()
WATCH_S = 20


def start_top() -> tuple[subprocess.Popen[bytes], float]:
    """On a terminal of its own. Also gives the time until its title is drawn."""
    ours, theirs = pty.openpty()
    started_s, drawn = time.perf_counter(), b""
    settings = os.environ | {"COLUMNS": "120", "LINES": "40", "TERM": "xterm-256color"}
    top = subprocess.Popen(
        [Path(sys.executable).with_name("neuron-top")], stdin=theirs, stdout=theirs, stderr=theirs, env=settings
    )
    while b"emulated clock" not in drawn:
        drawn += os.read(ours, 65536)
    first_frame_s = time.perf_counter() - started_s
    threading.Thread(target=lambda: all(iter(lambda: os.read(ours, 65536), b"")), daemon=True).start()
    return top, first_frame_s


def cpu_s(process: psutil.Process, thread: int | None = None) -> float:
    return sum(item.user_time + item.system_time for item in process.threads() if thread in (None, item.id))


def main() -> None:
    started_s = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import textual.app, textual.widgets._data_table"], check=True)
    import_s = time.perf_counter() - started_s
    top, first_frame_s = start_top()
    print(f"First frame: {first_frame_s:.2f} s, {first_frame_s / import_s:.1f}x importing Textual")
    watcher = psutil.Process(top.pid)
    time.sleep(1)
    before_s = cpu_s(watcher)
    time.sleep(WATCH_S)
    print(f"With nothing running: {(cpu_s(watcher) - before_s) / WATCH_S:.1%} of a core")

    import torch

    import neuronscope
    from neuronscope.profiler.live.outcomes import outcome_of
    from neuronscope.profiler.live.publisher import publisher
    from neuronscope.runtime.frontends.models.demo import demo

    torch.set_num_threads(1)
    model, inputs = demo()
    compiled = neuronscope.trace(model.eval(), inputs)
    before_s, started_s, calls = cpu_s(watcher), time.perf_counter(), 0
    while time.perf_counter() - started_s < WATCH_S:
        output, calls = compiled(*inputs), calls + 1
    print(f"Watching a busy model: {(cpu_s(watcher) - before_s) / WATCH_S:.1%} of a core")
    top.kill()
    (thread,) = [item for item in threading.enumerate() if item.name == "neuronscope-live"]
    thread_s, started_s = cpu_s(psutil.Process(), thread.native_id), time.perf_counter()
    for _ in range(calls):  # What each call does for the live view, again and on its own.
        with publisher().ledger:
            publisher().note(compiled._first, compiled._identity, outcome_of([output]))
    print(f"Publishing: {(thread_s + time.perf_counter() - started_s) / WATCH_S:.2%} of the demo model's run")


if __name__ == "__main__":
    main()
