"""Each kind of core is described in its own words, in every view."""

import io
import json
import re
from pathlib import Path

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn import functional

import neuronscope
from helpers import Calls, graph_of, meta, mlp, profiled
from neuronscope.profiler.advice.trials import with_findings
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.running.estimate import estimate
from neuronscope.profiler.running.fit import estimate_fitting
from neuronscope.runtime.options import parse_options
from neuronscope.traces.combine import combine
from neuronscope.traces.errors import DoesNotFitError, InputError
from neuronscope.traces.live.reading import CoreUse, Instance, LoadedModel, Process, Reading
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.export.chrome import export_chrome_trace
from neuronscope.viewer.report import page
from neuronscope.viewer.terminal.summary import render_summary
from neuronscope.viewer.top import pages
from neuronscope.viewer.top.explorer import Explorer
from neuronscope.viewer.top.live_app import LiveApp
from neuronscope.viewer.top.memory_tree import memory_tree
from neuronscope.viewer.top.plain_report import plain_report
from neuronscope.viewer.top.plots.roofline import draw_roofline
from neuronscope.viewer.top.plots.timeline import draw_timeline

NEURON_WORDS = re.compile(
    r"Neuron|\bN[CD] ?\d|[Ee]ngine|Vector|Scalar|GpSimd|DMA|SBUF|sbuf|PSUM|HBM|128 × 128|AWS's|Inf1|Trn|\bspill"
)


def block(dtype=torch.float32, width=1024):
    def forward(self, x):
        heads = self.first(x).view(1, -1, width // 64, 64).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads)
        return self.second(functional.gelu(attended.transpose(1, 2).reshape(1, -1, width)))

    layers = {name: nn.Linear(width, width, dtype=dtype, device="meta") for name in ("first", "second")}
    return graph_of(Calls(forward, **layers), meta(1, 256, width, dtype=dtype), shape_only=True)


def advised(graph, **options):
    program, trace = estimate(graph, parse_options(options))
    return Analysis(combine([with_findings(graph, program, trace)], [0]))


def text_of(*renderables):
    console = Console(width=140, file=io.StringIO())
    for renderable in renderables:
        console.print(renderable)
    return console.file.getvalue()


def every_view(analysis, monkeypatch):
    program = analysis.main
    groups = records_of(program.groups)
    monkeypatch.setitem(page._environment().globals, "plotly", str)  # The library's source is not ours.
    export_chrome_trace(analysis, "chrome.json")
    events = json.loads(Path("chrome.json").read_text())["traceEvents"]
    rows = [pages.operator_row(0, group, vocabulary_of(program.record)) for group in groups]
    return {
        "terminal": text_of(render_summary(analysis, program, 140, textured=True)),
        "report": page.render_report(analysis),
        "chrome": " ".join(f"{event.get('name')} {event.get('args', {}).get('name')}" for event in events),
        "explorer": text_of(
            Explorer.HELP,
            *(row.cells["Limiter"].shown for row in rows),
            *(pages.operator_detail(program, group) for group in groups),
            *draw_roofline(program, 120, 30),
            *draw_timeline(program, 0, program.record.device_ns, 120, 30),
            pages.memory_page(program, 120, 30),
        ),
    }


@pytest.mark.parametrize(
    ("options", "own_words"),
    [
        ({"instance": "g5.12xlarge", "tp": 2, "pp": 2, "overlap": False}, ["GPU", "Tensor Cores", "PCIe"]),
        ({"instance": "p5.48xlarge", "tp": 2}, ["GPU", "Tensor Cores", "NVLink"]),
        ({"instance": "h100"}, ["Matmul"]),
    ],
)
def test_no_view_of_another_device_uses_neurons_words(options, own_words, monkeypatch):
    views = every_view(advised(block(), **options), monkeypatch)

    assert {name: NEURON_WORDS.findall(text) for name, text in views.items()} == {name: [] for name in views}
    for name in "terminal", "report", "chrome":
        assert [word for word in own_words if word not in views[name]] == [], name


def test_debug_on_a_gpu_does_not_cite_awss_compiler(cli):
    Path("model.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(8, 8), (torch.ones(2, 8),)\n")
    shown = cli("debug", "model.py:build", "--instance", "g4dn.xlarge", "--auto-cast", "matmult").out

    assert "Device support" in shown
    assert NEURON_WORDS.findall(shown) == []


def test_the_live_view_names_gpus_and_keeps_neurons_words_for_neuron():
    use = CoreUse(utilization=0.5, busy_shares={"tensor": 0.4, "dma": 0.2}, memory_bytes={"weights": 1024})
    model = LoadedModel(name="mlp", model_id=1, is_running=True, memory_bytes={0: {"weights": 1024}})
    processes = [Process(cores={0: use}, models=[model])]
    gpu = Instance(name="g5.xlarge", core_kind="gpu", cores=1, cores_per_chip=1)
    neuron = Instance(name="inf2.xlarge", first_core=1, cores=2, cores_per_chip=2)
    alone = Reading(origin="emulated", instances=[gpu], processes=processes)
    both = text_of(plain_report(Reading(origin="emulated", instances=[gpu, neuron], processes=processes), 110))

    assert NEURON_WORDS.findall(text_of(plain_report(alone, 110), LiveApp.HELP)) == []
    assert [node.name for node in memory_tree(alone, processes)] == ["GPU 0", "mlp 1", "weights"]
    assert re.search(r"Ten CUD Mem.*1 GPU,.*GPU0 .*Ten Vec Sca DMA.*2 cores,.*NC0 ", both, re.DOTALL)


def test_errors_count_gpus_and_offer_another_gpu_instance():
    # The weights take 2 × 100,000² bytes, which is 18.6 GiB: more than a T4's 16 GiB, and less than 22.4 GiB.
    layer = nn.Linear(100_000, 100_000, dtype=torch.float16, device="meta")
    graph = graph_of(layer, meta(1, 100_000, dtype=torch.float16), shape_only=True)

    with pytest.raises(DoesNotFitError, match=r"fullest GPU .* --instance g[56]\.xlarge --tp 1"):
        estimate_fitting(graph, parse_options({"instance": "g4dn.xlarge"}))
    with pytest.raises(InputError, match="needs 2 GPUs"):
        neuronscope.trace(mlp(), torch.ones(1, 64), instance="g5.xlarge", tp=2)


def changes_on(instance, graph, **options):
    return {
        finding.title: finding.change for finding in advised(graph, instance=instance, **options).main.record.findings
    }


def test_tf32_is_advised_only_on_a_gpu_whose_tf32_peak_is_higher():
    title = "Allow TF32 in the FP32 matmuls"
    graph = block(width=4096)

    assert changes_on("p4d.24xlarge", graph)[title] == "--auto-cast matmult --auto-cast-type tf32"
    assert title not in changes_on("g5.xlarge", graph)  # Both of the A10G's peaks are 35 TFLOP/s.


def test_a_gpu_without_bf16_is_advised_to_use_fp16():
    changes = changes_on("g4dn.xlarge", block(), auto_cast="matmult")

    assert changes["Use FP16 in place of BF16"] == "--auto-cast-type fp16"


def test_the_note_on_the_serving_stack_claims_flash_attention_only_where_it_is_fused():
    def note_on(function):
        (note,) = profiled(function, meta(2, 4, 16, 8, dtype=torch.float16), instance="g5.xlarge").record.notes
        return str(note)

    fused = note_on(lambda x: functional.scaled_dot_product_attention(x, x, x))
    written = note_on(lambda x: (x @ x.mT).softmax(-1) @ x)

    assert ("flash attention" in fused, "stores its scores" in fused) == (True, False)
    assert ("flash attention" in written, "stores its scores" in written) == (False, True)
