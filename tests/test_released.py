"""What users rely on: the public API and flags, and the files that earlier versions wrote.

Nothing in `fixtures` may be changed or removed. A new name or flag is added to `public_surface.json`, and a new format
gets a folder of its own.
"""

import inspect
import json

import pytest
import torch
import typer

import neuronscope
from helpers import ROOT
from neuronscope.runtime.options import Options
from neuronscope.viewer.cli.main import app
from neuronscope.viewer.top.main import app as top_app

FIXTURES = ROOT / "tests/fixtures"
FORMAT_1 = FIXTURES / "format-1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())
FORMAT_2 = FIXTURES / "format-2"
EXPECTED_2 = json.loads((FORMAT_2 / "expected.json").read_text())


def parameters(function):
    signature = inspect.signature(function)
    bare = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def public_surface(cli):
    commands = typer.main.get_command(app).commands | {"neuron-top": typer.main.get_command(top_app)}
    functions = {name: getattr(neuronscope, name) for name in neuronscope.__all__} | {
        "custom_op.load": neuronscope.custom_op.load
    }
    for cls in neuronscope.CompiledModel, neuronscope.Run, neuronscope.Ranking:
        functions |= {f"{cls.__name__}.{name}": item for name, item in vars(cls).items() if name[0] != "_"}
    surface = {name: parameters(item) if inspect.isfunction(item) else "" for name, item in functions.items()}
    surface["DebugRun"] = " ".join(
        sorted(name for name in vars(neuronscope.debug(torch.relu, torch.ones(1))) if name[0] != "_")
    )
    surface["options"] = " ".join(name for name in Options.__struct_fields__ if name != "device_text")
    for name, command in commands.items():
        flags = (flag for item in command.params for flag in (*item.opts, *item.secondary_opts) if flag[0] == "-")
        surface[f"command {name}"] = " ".join(sorted(flags))
    for name in "run", "debug", "generate":
        document = cli("view", FORMAT_1 / f"{name}.nstrace", "--output-format", "json").json()
        surface[f"JSON of {name}"] = " ".join(sorted(document))
    return surface | {"JSON summary": " ".join(document["summary"]), "JSON ops": " ".join(document["ops"][0])}


def test_the_public_surface_is_as_pinned(cli):
    assert public_surface(cli) == json.loads((FIXTURES / "public_surface.json").read_text())


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith(".nstrace")])
def test_a_trace_of_format_1_opens_whole(cli, name):
    run = neuronscope.load(FORMAT_1 / name)
    figures = run.summary.latency_s, run.summary.model_flops, len(run.ops), len(run.executions)

    assert figures == tuple(EXPECTED[name].values())
    for output_format in "html", "summary-text", "chrome":
        cli("view", FORMAT_1 / name, "--output-format", output_format, "--output-file", "view")


@pytest.mark.parametrize("name", EXPECTED_2)
def test_a_trace_of_format_2_opens_whole(cli, name):
    run = neuronscope.load(FORMAT_2 / name)
    figures = run.summary.latency_s, run.summary.model_flops, len(run.ops), len(run.executions)

    assert figures == tuple(EXPECTED_2[name].values())
    cli("view", FORMAT_2 / name, "--output-format", "summary-text")


def test_a_program_and_a_device_file_of_format_1_still_run():
    compiled = neuronscope.load_program(FORMAT_1 / "model.nsprog", instance=FORMAT_1 / "device.toml")
    outputs = compiled(torch.linspace(-1, 1, 72).reshape(2, 1, 6, 6))

    torch.testing.assert_close(outputs["logits"], torch.tensor(EXPECTED["model.nsprog"]))
