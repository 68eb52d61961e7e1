"""`plan` on Llama-3-8B beside one `run`, and its simulation at ten times the requests."""

import time
import tracemalloc

from neuronscope.profiler.planning.load import Lengths, load_at_rate
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.simulation import simulate
from neuronscope.profiler.planning.step_times import CompiledSteps
from processes import MODELS, PROFILE, cost_of

SET_UP = "--instance inf2.48xlarge --tp 8"
LENGTHS = "--prompt-tokens 1000 --output-tokens 250"


def simulate_chat(count: int) -> None:
    server = Server(max_batch=32, max_len=2048, has_static_shapes=True, buckets=(512, 1024))
    times = CompiledSteps(lambda shape: 0.1 if shape.phase == "prefill" else 0.02, server)
    simulate(load_at_rate(3, "poisson", Lengths(500, 1500), Lengths(100, 400), count), server, times)


def simulation_s(count: int) -> float:
    started_s = time.process_time()
    simulate_chat(count)
    return time.process_time() - started_s


if __name__ == "__main__":
    few_s, many_s = (min(simulation_s(count) for _ in range(2)) for count in (10_000, 100_000))
    tracemalloc.start()
    simulate_chat(100_000)
    peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(f"100,000 requests: {many_s:.1f} s, or {many_s / few_s:.1f}x 10,000 (target: 10x), in {peak_mb:.0f} MB")

    model = MODELS / "llama-3-8b"
    run_s = cost_of(PROFILE, "run", model, *SET_UP.split(), "--phase", "decode", "--context", 1280).cpu_s
    for name, flags, target in (
        ("One set-up, 10,000 requests", f"{SET_UP} --rate 5", 3),
        ("A search of every instance", "--rate 20 --max-ttft 1s --max-tpot 40ms", 10),
    ):
        plan_s = cost_of(PROFILE, "plan", model, *LENGTHS.split(), *flags.split()).cpu_s
        print(f"{name}: {plan_s:.0f} s of CPU, or {plan_s / run_s:.1f}x one run of {run_s:.0f} s (target: {target}x)")
