import runpy
from pathlib import Path

import pytest
import torch

import neuronscope
from helpers import ROOT, graph_of, meta, only_row, profiled, recorded

EXAMPLE = ROOT / "examples/custom_op/model.py"
# This operator has one kernel for all devices and no shape function, as in PyTorch's shortest tutorial.
BARE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
at::Tensor triple(const at::Tensor& x) {
  at::Tensor y = x.clone();
  for (int64_t i = 0; i < y.numel(); i++) y.mutable_data_ptr<float>()[i] *= 3;
  return y;
}
TORCH_LIBRARY(bare, m) { m.def("triple", triple); }
"""


@pytest.fixture(autouse=True)
def _builds_stay_in_the_test(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "built here"))


def python_operator(name):
    @torch.library.custom_op(f"costs::{name}", mutates_args=())
    def operator(x: torch.Tensor, passes: int = 3) -> torch.Tensor:
        return x * passes

    operator.register_fake(lambda x, passes=3: torch.empty_like(x))
    return operator


def test_the_example_replaces_a_chain_with_one_operator(cli):
    example = runpy.run_path(str(EXAMPLE))
    features = torch.randn(8, 512)
    chain, _ = example["chain"]()
    custom, example_inputs = example["custom"]()
    custom.load_state_dict(chain.state_dict())
    torch.testing.assert_close(neuronscope.trace(custom, example_inputs)(features), chain(features))

    for name in "chain", "custom":
        cli("run", f"{EXAMPLE}:{name}", "-o", f"{name}.nstrace", "--json", "--no-advice")
    diff = cli("diff", "chain.nstrace", "custom.nstrace", "--json").json()
    ops = neuronscope.load("custom.nstrace").ops
    (row,) = ops.query("op == 'robust.center'").itertuples()
    removed = {change["op"] for change in diff["ops"] if change["status"] == "removed"}

    assert removed == {"aten.abs", "aten.lt", "aten.index", "aten.mean", "aten.sub"}
    assert diff["after"]["summary"]["unmodelled_ops"] == []
    assert (row.limiter, row.flops, row.hbm_bytes) == ("gpsimd", 4 * 8 * 1024, 2 * 8 * 1024 * 4)
    assert row.time_s == pytest.approx(4 * 8 * 1024 * 4.8e-9, rel=0.01)  # AWS measured 4.8 ns a step.


def test_an_operator_without_cost_or_shape_function():
    Path("bare.cpp").write_text(BARE)
    triple = neuronscope.custom_op.load("bare", ["bare.cpp"]).triple
    x = torch.randn(64, 64)
    run = recorded(triple, x)
    with neuronscope.profile() as plain:
        triple(x)

    assert neuronscope.trace(triple, x)(x + 1).equal((x + 1) * 3)
    assert run.summary.unmodelled_ops == plain.summary.unmodelled_ops == ["bare.triple"]
    assert run.ops["limiter"][0] == "gpsimd"
    assert recorded(triple, x, instance="inf1.xlarge").ops.set_index("op")["limiter"]["bare.triple"] == "host"
    with pytest.raises(neuronscope.NeuronscopeError, match=r"no shape function.*register_fake"):
        graph_of(triple, meta(64, 64))

    neuronscope.custom_op.load("bare", ["bare.cpp"], multicore=True)
    assert recorded(triple, x).ops["time_s"][0] == pytest.approx(run.ops["time_s"][0] / 8, rel=0.01)
    Path("bare.cpp").write_text(BARE.replace("3", "4"))
    with pytest.raises(neuronscope.NeuronscopeError, match="Start Python again"):
        neuronscope.custom_op.load("renamed", ["bare.cpp"])


def test_each_failure_to_build_names_its_cause(monkeypatch):
    Path("wrong.cpp").write_text("int f() {\n  return missing;\n}\n")
    with pytest.raises(neuronscope.NeuronscopeError, match=r"does not compile.*\n.*wrong.cpp:2.*missing"):
        neuronscope.custom_op.load("wrong", "wrong.cpp")
    with pytest.raises(neuronscope.NeuronscopeError, match=r"absent.cpp: No such file"):
        neuronscope.custom_op.load("absent", "absent.cpp")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(neuronscope.NeuronscopeError, match=r"no C\+\+ compiler 'no-such-compiler'"):
        neuronscope.custom_op.load("wrong", "wrong.cpp")


@pytest.mark.parametrize(
    ("engine", "peak"), [("tensor", 2 * 128**2 * 2.8e9 / 4), ("vector", 128 * 1.12e9), ("host", 50e9)]
)
def test_a_declared_cost_sets_flops_bytes_and_engine(engine, peak):
    operator = python_operator(engine)
    neuronscope.register_cost(
        operator, flops=lambda x, passes: passes * x.numel() * 10**6, bytes_moved=1001, engine=engine
    )
    row = only_row(profiled(operator, meta(5, 7)), f"costs.{engine}")

    assert (row.flops, row.min_bytes, row.limiter) == (3 * 35 * 10**6, 1001, engine)
    assert row.model_flops == (row.flops if engine == "tensor" else 0)
    assert row.time_s == pytest.approx(row.flops / peak, rel=0.001)


def test_a_stored_program_keeps_the_cost(cli):
    operator = python_operator("stored")
    neuronscope.register_cost("costs::stored", flops=77)
    neuronscope.trace(operator, torch.ones(3)).save("stored.nsprog")
    neuronscope.register_cost(torch.ops.costs.stored, flops=1)

    assert cli("run", "stored.nsprog", "--json").json()["ops"][0]["flops"] == 77


def test_a_wrong_cost_is_refused():
    operator = python_operator("wrong")
    for op, settings, message in [
        ("costs::wrnog", {"flops": 1}, "Did you mean costs.wrong"),
        ("aten::mm", {"flops": 1}, "has a cost rule already"),
        (operator, {"flops": -1}, "from 0"),
        (operator, {"flops": 1, "engine": "gpu"}, "gpsimd"),
    ]:
        with pytest.raises(neuronscope.NeuronscopeError, match=message):
            neuronscope.register_cost(op, **settings)
    neuronscope.register_cost(operator, flops=lambda x: 1)
    with pytest.raises(neuronscope.NeuronscopeError, match=r"must take \(x, passes\)"):
        neuronscope.trace(operator, torch.ones(3))
