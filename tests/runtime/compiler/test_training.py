import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from training_steps import executed_gradients, step_of

import neuronscope
from helpers import Calls, mlp, only_row, tables_of
from neuronscope.runtime.frontends.models.loader import find_source
from neuronscope.runtime.frontends.models.request import Request
from zoo import add_adapters, write_model


def trained(model, *inputs, **options):
    return tables_of(step_of(model, *inputs, shape_only=True).graph, **options)


def assert_gradients_match(model, *inputs, least=1, **options):
    found = executed_gradients(step_of(model, *inputs), **options)
    model(*inputs).backward()
    expected = {name: item.grad for name, item in model.named_parameters() if item.grad is not None}

    assert len(found) >= least
    assert found.keys() == expected.keys() or "tp" in options
    for name, gradient in found.items():
        wanted = expected[name].as_strided(gradient.shape, (1,))
        torch.testing.assert_close(gradient, wanted, atol=1e-4 * float(wanted.abs().max()) + 1e-7, rtol=1e-3, msg=name)


def overwritten(self, x):
    y = self.a(x)
    y[:, :2] = y[:, 2:4] * 3
    y[:, 1].mul_(y[:, 5].clone())
    return functional.silu(y.add_(1), inplace=True).sum()


def without_gradient(self, x):
    with torch.no_grad():
        target = self.b(x)
    return ((self.a(x) - target) * self.b(x).detach().t().t()).square().mean()


LOSSES = {
    "views": lambda self, x: (self.a(x).t()[1::2] @ self.b(x).expand(2, 4, 6)).tanh().sum(),
    "twice": lambda self, x: (self.a(self.a(x)).sigmoid() * (y := self.b(x)) * y / (y.exp() + 1)).mean(),
    "in place": overwritten,
    "stopped": without_gradient,
    "picked": lambda self, x: torch.cat([self.a(x).topk(2).values, self.b(x)[[0, 0, 1, 3]].softmax(1)], 1).std(),
    "classes": lambda self, x: functional.cross_entropy(self.a(x).relu_() + self.b.bias, torch.tensor([0, 1, 5, 2])),
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_equal_autograds(name):
    assert_gradients_match(Calls(LOSSES[name], a=nn.Linear(6, 6), b=nn.Linear(6, 6)), torch.randn(4, 6))


def with_own_loss(name):
    built = find_source(Request(model=str(write_model(Path(name), name)), batch=2, seq=8)).build(shape_only=False)
    return Calls(lambda self: self.model(**built.kwargs)[0].square().mean(), model=built.model)


@pytest.mark.parametrize(
    "name", ["bert", "gpt2", "llama", "mixtral", "resnet", "t5", "vit", "mobilenet_v2", "whisper", "mamba"]
)
def test_real_architectures_have_autograds_gradients_and_no_unmodelled_operator(name):
    assert_gradients_match(with_own_loss(name))
    assert trained(with_own_loss(name).train()).summary.unmodelled_ops == []


@pytest.mark.parametrize(("name", "tp"), [("gpt2", 2), ("llama", 2), ("llama", 3), ("llama", 4), ("mixtral", 2)])
def test_every_rank_together_gives_the_whole_models_gradients(name, tp):
    assert_gradients_match(with_own_loss(name), least=3, tp=tp)


def test_the_backward_pass_of_a_grouped_convolution():
    tables = trained(nn.Conv2d(8, 8, 3, padding=1, groups=8), torch.randn(1, 8, 8, 8, requires_grad=True))

    assert tables.summary.model_flops == 3 * 2 * 8 * 8 * 8 * 9 == 27_648


def test_only_needed_gradients_count_and_each_belongs_to_its_module():
    model = mlp()
    each = 2 * 5 * 64 * 128
    flops = trained(model, torch.randn(5, 64)).ops.groupby("module")["model_flops"].sum()
    model[2].requires_grad_(False)

    assert (flops["0"], flops["2"]) == (2 * each, 3 * each)  # The input needs no gradient.
    assert trained(model, torch.randn(5, 64)).summary.model_flops == 4 * each


def test_attention_with_dropout_stays_one_operator_each_way():
    model = Calls(lambda self, x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1))
    tables = trained(model, torch.randn(1, 3, 32, 16, requires_grad=True))
    backward = only_row(tables, "aten.scaled_dot_product_attention_backward")
    matmul_flops = 2 * 3 * 32 * 32 * 16

    assert (backward.model_flops, backward.tensor_flops) == (4 * matmul_flops, 5 * matmul_flops)


@pytest.mark.parametrize(("optimizer", "states"), [("adamw", 2), ("momentum", 1), ("sgd", 0)])
def test_memory_by_kind(optimizer, states):
    tables = trained(
        nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 8)), torch.randn(4096, 64), optimizer=optimizer
    )
    kinds, buffers = tables.peak.bytes_by_kind, tables.buffers

    assert kinds["weights"] == kinds["gradients"] == (64 * 4096 + 4096 + 4096 * 8 + 8) * 4
    assert kinds.get("optimizer state", 0) == states * kinds["weights"]
    # ReLU and the layer after it share one tensor, and the loss needs the output.
    assert buffers.query("kind == 'saved activations'")["size_bytes"].sum() == (4096 * 4096 + 4096 * 8) * 4


def test_accumulation_repeats_the_passes_and_updates_once():
    one, two, four = (trained(mlp(512), torch.randn(64, 512), grad_accum=count, dp=2) for count in (1, 2, 4))
    three = trained(mlp(512), torch.randn(64, 512), grad_accum=3, dp=2)

    assert four.summary.model_flops == four.ops["model_flops"].sum() == 4 * one.summary.model_flops
    assert four.record.device_ns - three.record.device_ns == three.record.device_ns - two.record.device_ns
    assert four.summary.throughput_per_s == pytest.approx(2 * 4 * 64 / four.summary.interval_s)
    link = four.intervals[four.intervals["lane"] == "link"]
    assert sorted(link["activity"]) == ["background transfer", "wait for the replicas"]
    assert four.intervals["end_ns"].max() <= four.record.device_ns
    assert only_row(four, "neuronscope.average_gradients").min_bytes == 2 * one.summary.weight_bytes


def test_tensor_parallelism_adds_one_all_reduce_each_way_and_halves_the_state():
    x = torch.randn(64, 512, requires_grad=True)
    whole, split = trained(mlp(512), x), trained(mlp(512), x, tp=2)

    assert (split.ops["op"] == "neuronscope.all_reduce").sum() == 2
    assert split.summary.model_flops == whole.summary.model_flops == 2 * split.ops["model_flops"].sum()
    assert split.peak.bytes_by_kind["optimizer state"] == pytest.approx(
        whole.peak.bytes_by_kind["optimizer state"] / 2, rel=0.01
    )


def loop(model, criterion, optimizer, batches, accumulate=1):
    for index, (x, target) in enumerate(batches, 1):
        loss = criterion(model(x)[:, 0], target) / accumulate
        loss.backward()
        if index % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_training_loop_is_one_program_and_trains_as_it_would_unwatched(accumulate):
    model = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    twin = copy.deepcopy(model)
    batches = [(torch.randn(2, 8, 32), torch.tensor([3, 1])) for _ in range(6)]
    torch.manual_seed(1)
    loop(twin, nn.CrossEntropyLoss(), torch.optim.Adam(twin.parameters()), batches, accumulate)
    torch.manual_seed(1)
    with neuronscope.profile() as run:
        loop(model, nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters()), batches, accumulate)

    assert all(item.equal(other) for item, other in zip(model.parameters(), twin.parameters(), strict=True))
    assert [(item.name, item.calls) for item in run.programs] == [("TransformerEncoderLayer", 6 // accumulate)]
    assert run.summary.model_flops == accumulate * trained(model, batches[0][0]).summary.model_flops
    assert run.summary.unmodelled_ops == []
    assert {"aten.scaled_dot_product_attention_backward", "neuronscope.adamw"} <= set(run.ops["op"])
    assert "linear1" in set(run.ops.query("op == 'aten.addmm_backward'")["module"])


def test_a_backward_pass_without_modules_or_optimizer():
    weight, x = torch.randn(5, 7, requires_grad=True), torch.randn(3, 5)
    with neuronscope.profile() as run:
        for _ in range(2):
            (x @ weight).sum().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad

    assert [(item.calls, item.summary.model_flops) for item in run.programs] == [(2, 2 * 2 * 3 * 5 * 7)]


def test_the_command_line(cli):
    Path("net.py").write_text("import torch\nbuild = lambda batch=4: (torch.nn.Linear(64, 32), torch.ones(batch, 64))")
    text = cli(
        "run", "net.py:build", "--phase", "train", "--optimizer", "AdamW", "--dp", 2, "--chrome", "step.json"
    ).out
    cli("compile", "net.py:build", "--phase", "train", "-o", "step.nsprog")

    assert all(words in text for words in ("a step", "optimizer state", "gradients", "Executed with real weights"))
    assert cli("run", "step.nsprog", "--json").json()["summary"]["model_flops"] == 2 * 2 * 4 * 64 * 32
    assert cli("debug", "net.py:build", "--phase", "train", "--dtype", "bf16", "--json").json()["passed"]
    assert "Add --phase train" in cli("run", "net.py:build", "--grad-accum", 2, status=2).err
    assert "too few for --pp 2" in cli("run", "net.py:build", "--phase", "train", "--pp", 2, status=2).err


@pytest.mark.parametrize("with_second", [False, True])
def test_each_optimizer_updates_only_its_own_weights(with_second):
    model = mlp()
    optimizers = [torch.optim.Adam(model[2].parameters())]
    expected = {("2", "neuronscope.adamw")}
    if with_second:
        optimizers.append(torch.optim.SGD(model[0].parameters()))
        expected.add(("0", "neuronscope.sgd"))
    with neuronscope.profile(advice=False, tp=2) as run:
        for _ in range(2):
            model(torch.randn(4, 64)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    updates = run.ops[run.ops["op"].isin(("neuronscope.adamw", "neuronscope.sgd"))]

    assert set(zip(updates["module"], updates["op"], strict=True)) == expected
    assert [item.calls for item in run.programs] == [2]


@pytest.mark.parametrize("is_long", [False, True])
def test_split_adapters_have_autograds_gradients(monkeypatch, is_long):
    if is_long:  # On a long input, the narrow half of every adapter is split too.
        monkeypatch.setattr("neuronscope.runtime.compiler.shard.rewrite.MIN_ADAPTER_INPUT_ELEMENTS", 0)
    model = with_own_loss("llama")
    add_adapters(model.model.requires_grad_(False).model.layers)

    found = executed_gradients(step_of(model), tp=2, keeps_slices=True)

    model().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert found.keys() == expected.keys()
    assert found["model.model.layers.0.self_attn.q_proj.a.weight"].numel() == 2 * (16 if is_long else 32)
    for name, gradient in expected.items():
        if found[name].numel() < gradient.numel():  # The first rank has the first half of the axis that is not 2 long.
            gradient = gradient.chunk(2, dim=0 if name.endswith("b.weight") else 1)[0]
        torch.testing.assert_close(found[name], gradient.flatten(), atol=1e-7, rtol=1e-3, msg=name)
