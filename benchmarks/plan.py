"""`plan` on Llama-3-8B beside one `run`, and its simulation at ten times the requests."""

import time
import tracemalloc

from neuronscope.profiler.planning.load import Lengths, Load, load_at_rate
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.simulation import tally
from neuronscope.profiler.planning.step_times import CompiledSteps
from neuronscope.profiler.planning.traffic import Share
from processes import MODELS, PROFILE, cost_of

SET_UP = "--instance inf2.48xlarge --tp 8"
LENGTHS = "--prompt-tokens 1000 --output-tokens 250"


def simulate_chat(load: Load) -> None:
    server = Server(max_batch=32, max_len=2048, has_static_shapes=True, buckets=(512, 1024))
    times = CompiledSteps(lambda shape: 0.1 if shape.phase == "prefill" else 0.02, server)
    tally(Share(load, range(len(load))), server, times)


def simulation_s(load: Load) -> float:
    started_s = time.process_time()
    simulate_chat(load)
    return time.process_time() - started_s


def simulation_mb(load: Load) -> float:
    """The load itself, of 24 bytes a request, is not counted."""
    tracemalloc.start()
    simulate_chat(load)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


if __name__ == "__main__":
    few, many = (load_at_rate(3, "poisson", Lengths(500, 1500), Lengths(100, 400), count) for count in (10**4, 10**5))
    # Ten short simulations take as long as a long one, so a busy spell slows both alike.
    rounds = [(sum(simulation_s(few) for _ in range(10)) / 10, simulation_s(many)) for _ in range(3)]
    few_s, many_s = (min(times_s) for times_s in zip(*rounds, strict=True))
    few_mb, many_mb = simulation_mb(few), simulation_mb(many)
    print(f"100,000 requests: {many_s:.1f} s, or {many_s / few_s:.1f}x 10,000 (target: 10x)")
    print(f"Their memory: {many_mb:.1f} MB, or {many_mb / few_mb:.2f}x")

    model = MODELS / "llama-3-8b"
    run_s = cost_of(PROFILE, "run", model, *SET_UP.split(), "--phase", "decode", "--context", 1280).cpu_s
    for name, flags, target in (
        ("One set-up, 10,000 requests", f"{SET_UP} --rate 5", 3),
        ("A search of every instance", "--rate 20 --max-ttft 1s --max-tpot 40ms", 10),
    ):
        plan_s = cost_of(PROFILE, "plan", model, *LENGTHS.split(), *flags.split()).cpu_s
        print(f"{name}: {plan_s:.0f} s of CPU, or {plan_s / run_s:.1f}x one run of {run_s:.0f} s (target: {target}x)")
