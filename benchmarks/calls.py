"""What calling a compiled model costs: in time beside eager PyTorch, and in memory over many calls."""

import gc
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
import transformers

import neuronscope
from processes import MODELS


def time_s(work):
    started_s = time.perf_counter()
    work()
    return time.perf_counter() - started_s


def profiled_and_saved(folder):
    model = transformers.BertModel(transformers.AutoConfig.from_pretrained(MODELS / "bert-base")).eval()
    tokens = torch.randint(1000, 2000, (1, 128))
    compiled = neuronscope.trace(model, tokens)

    def profiled():
        with neuronscope.profile() as run:
            compiled(tokens)
        run.save(Path(folder, "bert.nstrace"))

    with torch.no_grad():
        pairs = [(time_s(lambda: model(tokens)), time_s(profiled)) for _ in range(22)]
    eager_s, profiled_s = map(median, zip(*pairs[1:], strict=True))
    first = f"{pairs[0][1] / eager_s:.1f}x the first time, which finds the advice"
    print(f"BERT-base, profiled and saved: {profiled_s / eager_s:.2f}x the eager {eager_s * 1e3:.0f} ms; {first}")


def many_calls():
    inputs = torch.randn(4, 16)
    compiled, sizes_bytes = neuronscope.trace(torch.nn.Linear(16, 16), inputs), []
    for count in 1_000, 99_000:
        for _ in range(count):
            compiled(inputs)
        time.sleep(1)  # The live view lists the operators meanwhile.
        gc.collect()
        sizes_bytes.append(psutil.Process().memory_info().rss)
    print(f"100,000 calls: {sizes_bytes[1] / sizes_bytes[0]:.4f}x the memory after 1,000")


if __name__ == "__main__":
    many_calls()
    with tempfile.TemporaryDirectory() as folder:
        profiled_and_saved(folder)
