import copy
import importlib.util
import io
import sys
import time
from pathlib import Path

import msgspec
import pytest
import torch
import transformers
from torch import nn

import neuronscope
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.sdk.compiler_flags import read_compiler_flags
from neuronscope.traces.errors import InputError
from neuronscope.traces.live.snapshots import live_folder, read_snapshots
from neuronscope.traces.settings.options import Options
from neuronscope.viewer.cli import launcher
from neuronscope.viewer.cli.launch_settings import LaunchSettings

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def net():
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)).eval()


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def test_a_saved_trace_computes_and_is_timed_as_its_flags_say(inspecting):
    model, x = net(), torch.randn(2, 6)
    expected = neuronscope.trace(model, x, instance="trn1.2xlarge", auto_cast="all")(x)
    script = inspecting()
    flags = ["--target=trn1", "--auto-cast all", "-O1", "--fast", 3]
    traced = script.sdk.trace(model, x, compiler_args=flags, compiler_workdir="work/net")
    torch.jit.save(traced, "work/net/net.pt")
    assert script.said[:2] == [
        "Compiler flags that do not change the estimate: -O1.",
        "Compiler flags that are not emulated, and were skipped: --fast 3.",
    ]

    script = inspecting()
    loaded = torch.jit.load("work/net/net.pt")
    assert torch.equal(loaded(x), expected)
    assert not torch.equal(model(x), expected)  # This call is the host's.
    with pytest.raises(RuntimeError, match=r"compiled for 'input' of shape \[2, 6\].*has shape \[3, 6\]"):
        loaded(torch.randn(3, 6))
    (record,) = script.executions()
    assert (record.hardware.instance, record.model_flops) == ("trn1.2xlarge", 2 * 2 * (6 * 5 + 5 * 3))

    script = inspecting(auto_cast="none")
    torch.testing.assert_close(torch.jit.load("work/net/net.pt")(x), model(x))
    assert "--auto-cast none replaces the script's --auto-cast all." in map(str, script.executions()[0].notes)


@pytest.mark.parametrize(
    ("flags", "asked"),
    [
        (None, {}),
        ("--auto-cast=matmul  --auto-cast-type fp16", {"auto_cast": "matmult", "auto_cast_type": "fp16"}),
        (["--target", "trn2", "--logical-nc-config", 1], {"instance": "trn2.3xlarge", "lnc": 1}),
        ("--lnc=2", {"instance": "trn2.3xlarge", "lnc": 2}),
        ("--tensorizer-options='--auto-cast all' --model-type transformer", {}),
    ],
)
def test_compiler_flags_become_options(flags, asked):
    assert read_compiler_flags(flags)[0] == asked


@pytest.mark.parametrize("flags", ["--target gpu", "--auto-cast", "--x 'open"])
def test_a_malformed_compiler_flag_is_an_error(flags):
    with pytest.raises(InputError, match="compiler_args"):
        read_compiler_flags(flags)


def test_a_traced_model_keeps_the_structure_of_its_call_and_can_be_scripted_into_another(inspecting):
    def function(pair, named, scale, absent):
        return {"sum": pair[0] + named["b"] * scale, "rest": (pair[1] * 2, [pair[0] + 1], None)}

    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x * 2) + 1

    script, model, x = inspecting(), net(), torch.randn(2, 6)
    arguments = ((x, x + 1), {"b": x}, 3, None)
    traced = saved_and_loaded(script.sdk.trace(function, arguments))
    assert str(traced(*arguments)) == str(function(*arguments))
    with pytest.raises(torch.jit.Error, match="traced with scale as 3"):
        traced(*arguments[:2], 4, None)

    wrapper = Wrapper(script.sdk.trace(model, x))
    for outer in wrapper, saved_and_loaded(torch.jit.script(wrapper)), torch.jit.trace(wrapper, x, check_trace=False):
        torch.testing.assert_close(outer(x), model(x * 2) + 1)
    assert len(script.executions()) == 1 + 3 + 1  # Tracing the wrapper calls it once.


def test_a_model_traced_without_padding_serves_a_padded_call(inspecting):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model, ids = transformers.BertModel(config).eval(), torch.tensor([[1, 2, 3, 4]])
    traced = inspecting().sdk.trace(model, (ids, torch.ones_like(ids)))
    mask = torch.tensor([[1, 1, 0, 0]])

    torch.testing.assert_close(traced(ids, mask)["pooler_output"], model(ids, mask).pooler_output)


def test_a_dynamic_batch_runs_in_padded_pieces(inspecting):
    script, model, x = inspecting(), net(), torch.randn(5, 6)
    traced = saved_and_loaded(script.sdk.dynamic_batch(script.sdk.trace(model, x[:2])))

    torch.testing.assert_close(traced(x), model(x))
    assert len(script.executions()) == 3
    with pytest.raises(RuntimeError, match="compiled for"):
        traced(torch.randn(4, 7))
    with pytest.raises(RuntimeError, match="cannot be joined"):
        script.sdk.dynamic_batch(script.sdk.trace(torch.sum, x[:2]))(x)


def test_replicas_that_run_together_are_one_execution(inspecting):
    script, model, x = inspecting(instance="inf2.24xlarge"), net(), torch.randn(9, 6)
    traced = script.sdk.trace(model, x[:2])
    parallel = script.sdk.DataParallel(traced, device_ids=[0, "nc:2", 3])

    torch.testing.assert_close(parallel(x), model(x))
    assert [record.replicas for record in script.executions()] == [3, 2]  # Nine samples are five pieces.
    assert script.sdk.DataParallel(traced).device_ids == list(range(12))
    parallel.disable_dynamic_batching()
    torch.testing.assert_close(parallel(x[:6]), model(x[:6]))
    for refused in x[:5], x[:8]:
        with pytest.raises(RuntimeError, match="compiled for"):
            parallel(refused)
    with pytest.raises(InputError, match=r"core 12.*12 cores"):
        script.sdk.DataParallel(traced, device_ids=[12])


def test_copies_and_replicas_are_one_compilation_and_the_job_rents_them_all(inspecting):
    script, x = inspecting(), torch.randn(6, 6)
    traced = script.sdk.trace(net(), x[:2])
    script.sdk.DataParallel(traced)(x[:4])
    job = Analysis(script.session.trace()).job
    assert job.usd == pytest.approx(job.time_s / 3600 * job.main.record.hardware.usd_per_hour)

    script.sdk.DataParallel(traced)(x)
    for loaded in saved_and_loaded(traced), saved_and_loaded(traced):
        loaded(x[:2])
    job = Analysis(script.session.trace()).job
    assert [(program.record.replicas, program.calls) for program in job.programs] == [(2, 2), (1, 1), (2, 2)]
    assert job.compilations == 1


def test_copies_on_other_cores_are_replicas_and_only_unused_cores_are_idle(inspecting):
    script, x = inspecting(), torch.randn(2, 6)
    traced = script.sdk.trace(net(), x)

    def replicas_and_idle_advice():
        findings = script.session.program_at(-1).advised_trace.manifest.programs[0].findings
        return script.executions()[-1].replicas, [item.change for item in findings if "idle" in item.title]

    for core, expected in (0, (1, ["--dp 2"])), (0, (1, ["--dp 2"])), (1, (2, [])):
        with script.sdk.neuron_cores_context(core, 1):
            saved_and_loaded(traced)(x)
        assert replicas_and_idle_advice() == expected
    job = Analysis(script.session.trace()).job
    assert (job.calls, len(job.programs)) == (3, 1)
    assert job.usd == pytest.approx(job.time_s / 2 / 3600 * job.main.record.hardware.usd_per_hour)

    script.sdk.DataParallel(traced)(x)  # One piece takes one core, whatever --dp says.
    assert replicas_and_idle_advice() == (1, [None])


def test_another_instance_need_not_pair_its_cores_as_the_script_asked(inspecting):
    script, x = inspecting(instance="trn1.2xlarge"), torch.randn(2, 6)
    script.sdk.trace(net(), x, compiler_args="--target trn2 --lnc 2")(x)

    assert script.executions()[0].hardware.instance == "trn1.2xlarge"


def test_models_show_on_the_cores_where_the_script_put_them(inspecting):
    script, x = inspecting(instance="trn1n.32xlarge"), torch.randn(2, 6)
    traced = script.sdk.trace(net(), x)
    models = [saved_and_loaded(traced) for _ in range(2)]
    with script.sdk.experimental.neuron_cores_context(start_nc=4, nc_count=2):
        models.append(saved_and_loaded(traced))
    script.sdk.move_trace_to_device(traced, 7)
    models += [traced, script.sdk.DataParallel(traced, [8, 9])]
    for model in models:
        model(torch.randn(4, 6) if model is models[-1] else x)

    shown, deadline_s = {}, time.monotonic() + 30
    while len(shown) < len(models) and time.monotonic() < deadline_s:
        time.sleep(0.05)
        shown = {
            program.cores: program.core_share
            for snapshot in read_snapshots(live_folder())
            for program in snapshot.programs
            if snapshot.claims[program.claim].machine.instance == "trn1n.32xlarge"
        }
    assert shown == pytest.approx({(0,): 1, (1,): 1, (4, 5): 0.5, (7,): 1, (8, 9): 1})


def pad_to_bucket(tensors: list[torch.Tensor], short: int):
    length = short if tensors[0].shape[1] <= short else 8
    return [nn.functional.pad(tensors[0], [0, 0, 0, length - tensors[0].shape[1]])], torch.tensor(int(length > short))


def test_buckets_share_their_weights_and_are_chosen_by_kernel_or_shape(inspecting):
    script, model, x = inspecting(), net(), torch.randn(1, 8, 6)
    config = script.sdk.BucketModelConfig(lambda: torch.jit.script(pad_to_bucket), bucket_kernel_constant_args=(4,))
    traced = saved_and_loaded(script.sdk.bucket_model_trace(lambda: (model, {}), [(x[:, :4],), (x,)], config))

    for length in 3, 5:
        torch.testing.assert_close(traced(x[:, :length])[:, :length], model(x[:, :length]))
    assert [record.model_flops for record in script.executions()] == [2 * 4 * 45, 2 * 8 * 45]
    assert len(traced.neuron_weights) == 4
    by_shape = script.sdk.bucket_model_trace(model, [x[:, :4], x])
    torch.testing.assert_close(by_shape(x), model(x))
    with pytest.raises(RuntimeError, match=r"\[1, 4, 6\] or \[1, 8, 6\], but this call has \[1, 5, 6\]"):
        by_shape(x[:, :5])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_are_those_of_the_trace_until_they_are_replaced(inspecting, mode):
    script, model, other, x = inspecting(), net(), net(), torch.randn(2, 6)
    with mode():
        traced = saved_and_loaded(
            script.sdk.trace(model, x, compiler_args="--auto-cast all", inline_weights_to_neff=False)
        )
        before = traced(x)
        model[0].weight.zero_()
    with pytest.raises(InputError, match=r"'2.bias' was traced with shape \[3\]"):
        script.sdk.replace_weights(traced, other.state_dict() | {"2.bias": torch.zeros(4)})
    with pytest.raises(InputError, match=r"Unknown weight 'module\.0\.bias'"):
        script.sdk.replace_weights(traced, {"module.0.bias": torch.zeros(5)})
    assert torch.equal(traced(x), before)

    script.sdk.replace_weights(traced, other)
    for replaced in traced, saved_and_loaded(traced):
        torch.testing.assert_close(replaced(x), other(x), atol=0.02, rtol=0)


def test_aliased_weights_and_inputs_are_state_on_the_device(inspecting):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Parameter(torch.zeros(2, 3), requires_grad=False)

        def forward(self, x, kept):
            return self.total, self.total + x, kept + 2 * x

    script, model, x, kept = inspecting(), Counter(), torch.ones(2, 3), torch.zeros(2, 3)
    traced = script.sdk.trace(model, (x, kept), input_output_aliases={model.total: 1, kept: 2})
    traced(x, kept)

    assert [output[0, 0] for output in saved_and_loaded(traced)(x, kept)] == [1, 2, 4]
    assert (model.total[0, 0], kept[0, 0]) == (0, 4)
    for module in traced, saved_and_loaded(traced), copy.deepcopy(traced):
        module(x, kept)
        (state,) = module.parameters()
        state.copy_(10 * x)
        assert module(x, kept)[1][0, 0] == state[0, 0] == 11


def test_what_the_compiler_refuses_is_listed_and_needs_partitioning(inspecting):
    def function(x):
        return torch.linalg.solve_triangular(x @ x, x, upper=True).relu().relu()

    script, x = inspecting(), torch.randn(4, 4)
    found = script.sdk.analyze(function, x)
    assert found["support_percentage"] == "75.00%"
    assert found["supported_operators"] == {"aten::matmul": 1, "aten::relu": 2}
    assert [entry["kind"] for entry in found["unsupported_operators"]] == ["aten::linalg_solve_triangular"]
    with pytest.raises(InputError, match=r"EVRF001.*partitioner_config"):
        script.sdk.trace(function, x)
    traced = script.sdk.trace(function, x, partitioner_config=script.sdk.PartitionerConfig())
    torch.testing.assert_close(traced(x), function(x))
    assert script.sdk.analyze(function, x, additional_ignored_ops={"aten::relu"})["support_percentage"] == "50.00%"


def test_the_operators_that_a_script_partitions_run_on_the_host(inspecting):
    script, model, x = inspecting(), net(), torch.randn(2, 6)
    config = script.sdk.PartitionerConfig(ops_to_partition={"aten::relu", "aten::gelu"})
    traced = saved_and_loaded(script.sdk.trace(model, x, partitioner_config=config))

    torch.testing.assert_close(traced(x), model(x))
    assert list(Analysis(script.session.trace()).job.main.support.unsupported["op"]) == ["aten.relu"]
    assert script.said[0].startswith("ops_to_partition names aten::gelu, which Sequential lacks")


@pytest.mark.parametrize(
    ("code", "error", "remedy"),
    [
        ("import torch_neuronx; torch_neuronx.nki_jit", AttributeError, "Use what is: trace"),
        ("from torch_neuronx import nki_jit", ImportError, "Use what is: trace"),
        ("import torch_neuronx.xla_impl.ops", ImportError, "Use what is: trace"),
        ("import torch_neuronx; torch_neuronx.experimental.profiler", AttributeError, "already profiling"),
        ("import torch_xla.core.xla_model", ModuleNotFoundError, "Leave the model on the CPU"),
    ],
)
def test_other_names_say_what_to_use(inspecting, code, error, remedy):
    inspecting()
    with pytest.raises(error, match=f"is not emulated.*{remedy}"):
        exec(code)
    assert importlib.util.find_spec("torch_xla") is None  # Libraries that ask must not take their XLA paths.


def test_the_package_is_absent_elsewhere_and_a_real_one_is_left_alone(inspecting, monkeypatch):
    assert importlib.util.find_spec("torch_neuronx") is None
    Path("torch_neuronx.py").write_text("is_real = True")
    monkeypatch.syspath_prepend(Path.cwd())
    load = torch.jit.load

    assert inspecting().sdk.is_real
    assert torch.jit.load is load
    del sys.modules["torch_neuronx"]


def test_inspect_times_only_the_compiled_calls_and_words_a_refusal(monkeypatch, capsys):
    script = (
        "import torch, torch_neuronx\n"
        "model, x = torch.nn.Linear(4, 3), torch.ones(2, 4)\n"
        "model(x[:1])\n"
        "traced = torch_neuronx.trace(model, x)\n"
        "for _ in range(3): torch.testing.assert_close(traced(x), model(x))\n"
        "traced(x[:1])"
    )
    settings = LaunchSettings(options=Options(), given=(), advice=False, trace_path="run.nstrace", command="")
    monkeypatch.setattr(sys, "argv", ["launcher", msgspec.json.encode(settings).decode(), "-c", script])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="2"):
        launcher.main()

    assert capsys.readouterr().err.splitlines()[-1].startswith("Error: Linear was compiled for 'input' of shape [2, 4]")
    run = neuronscope.load("run.nstrace")
    assert (len(run.executions), run.summary.model_flops) == (3, 2 * 2 * 4 * 3)
