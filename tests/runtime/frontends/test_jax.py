from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import neuronscope
from helpers import profiled, recorded

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


def random(*shape):
    return jnp.asarray(np.random.default_rng(sum(shape)).normal(size=shape), jnp.float32)


@jax.custom_vjp
def clipped(x):
    return x * 2


clipped.defvjp(lambda x: (x * 2, None), lambda _, grad: (grad,))
IDS = np.array([[0, 3], [2, 9]], np.int32)
NHWC = ("NHWC", "HWIO", "NHWC")
FUNCTIONS = {
    "dot_general": lambda x: (
        jnp.einsum("abcd,aced->eba", x, x.swapaxes(1, 2)),
        x[0, 0, 0] @ x[0, 1, 1],
        x[0, 0] @ x[0, 0, 0],
    ),
    "convolution": lambda x: lax.conv_general_dilated(x, random(3, 2, 2, 4), (2, 1), "SAME", None, (1, 2), NHWC, 2),
    "transposed": lambda x: (
        lax.conv_transpose(x, random(3, 3, 4, 2), (2, 2), "SAME"),
        lax.conv(x[0], random(2, 5, 2), (1,), "VALID"),
    ),
    "pooling": lambda x: [
        lax.reduce_window(x, start, function, window, (1, 2, 1, 1), "SAME")
        for start, function in ((-jnp.inf, lax.max), (jnp.inf, lax.min), (0.0, lax.add))
        for window in ((1, 3, 2, 1), (1, 2, 1, 1))
    ],
    "derivatives of pooling": lambda x: [
        derivative
        for pool in (
            lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"),
            lambda y: lax.reduce_window(y, jnp.inf, lax.min, (1, 1, 2, 1), (1, 1, 2, 1), "VALID"),
        )
        # Rounding makes ties, of which the first must get the whole gradient.
        for derivative in (jax.vjp(pool, x.round())[1](pool(x)), jax.jvp(pool, (x,), (jnp.sin(x),))[1])
    ],
    "gradient of grouped filters": lambda x: jax.grad(
        lambda w: (lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, NHWC, 2) ** 2).sum()
    )(random(3, 2, 2, 6)),
    "reductions": lambda x: (
        x.sum((0, 2)),
        x.max(),
        x.var(1),
        x.prod((0, 3)),
        x.argmin(2),
        (x > 0).any(1),
        lax.cumsum(x, 1, True),
    ),
    "gather": lambda x: (
        jnp.take(x, IDS, 1),
        x[:, IDS[0], 1:3, IDS[1] % 4],
        jnp.take_along_axis(x, x.argsort(2)[:, :, :2], 2),
        x[x.argmax() % 2],
    ),
    "scatter": lambda x: (
        x.at[:, IDS[1]].add(1.5),
        x.at[1, 2:4].set(x[0, :2]),
        x.at[:, np.array([5, 9])].set(jnp.array([1.0, 2.0])[:, None, None]),
    ),
    "slices": lambda x: (
        lax.dynamic_update_slice(x, -lax.dynamic_slice(x, (0, 1, x.argmax(), 0), (2, 2, 3, 4)), (0, 9, 1, 0)),
        lax.pad(x, 2.0, [(0, 0, 0), (1, -1, 1), (-1, 2, 0), (0, 0, 0)]),
        jnp.concatenate([*jnp.split(x[:, ::-2], 2, 3), jnp.tile(jnp.tril(x[:, :3]), 2)], 3),
        lax.top_k(x, 2),
        jnp.stack([x, x], 1),
    ),
    "element-wise": lambda x: [
        *(
            function(x)
            for function in (jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.elu, jax.nn.log_softmax, jnp.round)
        ),
        jax.nn.one_hot(x.astype(int) // 2 % 3, 3),
        jnp.where(x > 0, x**3, jnp.clip(x, -1, 0)),
        jax.nn.gelu(x, approximate=False),
    ],
    "nested": lambda x: {
        "a": jax.jit(lambda y: jax.checkpoint(jax.nn.relu)(clipped(y)))(x),
        "b": jax.grad(lambda y: jnp.tanh(y).sum())(x),
    },
    "scan": lambda x: lax.scan(lambda total, row: (total * 0.5 + row, total.sum()), x[1, 0], x[0], reverse=True),
    "branches": lambda x: (
        lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
        lax.while_loop(lambda y: abs(y).max() < 20, lambda y: y * 2, x),
    ),
    "attention": lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_outputs_equal_jaxs(name):
    function = FUNCTIONS[name]
    x = random(2, 6, 5, 4)
    compiled = neuronscope.trace(function, x)
    with neuronscope.profile(advice=False) as run:
        given = compiled(-x)
        wanted = jax.jit(function)(-x)

    assert jax.tree.structure(given) == jax.tree.structure(wanted)
    for one, other in zip(jax.tree.leaves(given), jax.tree.leaves(wanted), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)
    assert run.summary.unmodelled_ops == []


def test_random_numbers_are_jaxs_own_for_each_key():
    def function(key, older_key):
        keys = jax.random.split(jax.random.fold_in(key, 7), 3)
        floats = jax.vmap(lambda one: jax.random.normal(one, (2, 3)))(keys)
        return floats, keys[1], jax.random.bits(older_key, (3,)), jax.random.randint(key, (5,), -3, 10**9)

    compiled = neuronscope.trace(function, (jax.random.key(0), jax.random.PRNGKey(0)))
    arguments = jax.random.key(1), jax.random.PRNGKey(2)
    with neuronscope.profile(advice=False) as run:
        floats, *exact = compiled(*arguments)
    wanted_floats, *wanted = jax.jit(function)(*arguments)

    np.testing.assert_allclose(floats, wanted_floats, rtol=1e-4)
    assert all(one.dtype == other.dtype and (one == other).all() for one, other in zip(exact, wanted, strict=True))
    assert run.summary.unmodelled_ops == []
    assert "host" not in set(run.ops["limiter"])
    with pytest.raises(neuronscope.NeuronscopeError, match="'rbg' are not supported"):
        neuronscope.trace(jax.random.uniform, jax.random.key(0, impl="rbg"))


def mlp(params, x):
    for number, (weight, bias) in enumerate(params):
        with jax.named_scope(f"layers/{number}"):
            x = jax.nn.relu(x @ weight + bias)
    return x


def cnn(x):
    x = jax.nn.relu(lax.conv_general_dilated(x, random(3, 3, 3, 8), (1, 1), "SAME", dimension_numbers=NHWC))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID").reshape(2, -1) @ random(128, 5)


def block(params, x):
    query, key, value = jnp.split((jax.nn.standardize(x) @ params["qkv"]).reshape(2, 6, 12, 8), 3, 2)
    scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key))
    x += jnp.einsum("bhqk,bkhd->bqhd", scores, value).reshape(x.shape) @ params["out"]
    return x + jax.nn.gelu(x @ params["up"]) @ params["down"]


LAYERS = [(random(16, 24), random(24)), (random(24, 8), random(8))]
BLOCK = {"qkv": random(32, 96), "out": random(32, 32), "up": random(32, 48), "down": random(48, 32)}


@pytest.mark.parametrize(
    ("function", "inputs", "twin", "shape"),
    [
        (mlp, (LAYERS, random(3, 16)), nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 8)), (3, 16)),
        (
            cnn,
            (random(2, 8, 8, 3),),
            nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 5)),
            (2, 3, 8, 8),
        ),
        (block, (BLOCK, random(2, 6, 32)), nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), (2, 6, 32)),
    ],
)
def test_model_flops_equal_those_of_the_pytorch_twin(function, inputs, twin, shape):
    assert recorded(function, *inputs).summary.model_flops == profiled(twin, torch.randn(shape)).summary.model_flops


def test_scopes_lines_and_weights():
    run = recorded(jax.jit(mlp), LAYERS, random(3, 16))
    ops = run.ops.iloc[:-1]

    assert list(ops["module"].unique()) == ["layers.0", "layers.1"]
    assert {Path(source).name for source in ops["source"]} == {f"test_jax.py:{mlp.__code__.co_firstlineno + 3}"}
    assert run.summary.parameters == 16 * 24 + 24 + 24 * 8 + 8


def test_a_call_may_bring_other_weights_but_not_other_shapes():
    compiled = neuronscope.trace(mlp, (LAYERS, random(3, 16)), tp=2)
    other = jax.tree.map(jnp.negative, LAYERS)

    np.testing.assert_allclose(compiled(other, x=random(3, 16)), mlp(other, random(3, 16)), rtol=1e-4)
    with pytest.raises(neuronscope.NeuronscopeError, match="Trace it again"):
        compiled(LAYERS[:1], random(3, 16))


def test_bf16_and_arrays_without_values():
    x = random(4, 4).astype(jnp.bfloat16)
    shapes = jax.ShapeDtypeStruct((8, 2**20), jnp.bfloat16)

    assert (neuronscope.trace(jnp.negative, x)(x) == -x).all()
    assert neuronscope.trace(lambda y: y @ y.T, shapes)(shapes).shape == (8, 8)


def test_an_unknown_primitive_is_named_with_its_line():
    def function(x):
        return jnp.linalg.cholesky(x)

    with pytest.raises(
        neuronscope.NeuronscopeError, match=rf"'cholesky' at .*test_jax.py:{function.__code__.co_firstlineno + 1}"
    ):
        neuronscope.trace(function, jnp.eye(3))


def test_a_file_runs_casts_and_trains(cli):
    Path("net.py").write_text(
        "import jax.numpy as jnp\nbuild = lambda batch=3: (lambda w, x: jnp.tanh(x @ w) * 2, (jnp.ones((5, 7)), "
        "jnp.ones((batch, 5))))"
    )
    plain = cli("run", "net.py:build", "--json").json()
    narrow = cli("run", "net.py:build", "--json", "--dtype", "bf16").json()
    step = cli("run", "net.py:build", "--json", "--phase", "train").json()

    assert plain["summary"]["model_flops"] == step["summary"]["model_flops"] / 2 == 2 * 3 * 5 * 7
    assert (plain["summary"]["weight_bytes"], narrow["summary"]["weight_bytes"]) == (35 * 4, 35 * 2)


@pytest.mark.parametrize("shape", [(3, 8), (2, 3, 8)])
def test_sums_asked_for_in_fp32_do_not_overflow_and_are_timed_as_16_bits(shape):
    x = jnp.full(shape, 300, jnp.float16)

    def function(x):
        return jnp.einsum("...ik,...jk->...ij", x, x, preferred_element_type=jnp.float32)

    assert (neuronscope.trace(function, x)(x) == 8 * 300 * 300).all()
    assert list(recorded(function, x, shape_only=True).ops.query("model_flops > 0")["dtype"]) == ["fp16"]


def test_a_stored_program_takes_its_inputs_by_position():
    neuronscope.trace(mlp, (LAYERS, random(3, 16))).save("mlp.nsprog")
    (output,) = neuronscope.load_program("mlp.nsprog")(torch.ones(3, 16))

    np.testing.assert_allclose(output, mlp(LAYERS, jnp.ones((3, 16))), rtol=1e-4)


class Norm(NamedTuple):
    scale: Any

    def __call__(self, x):
        return x / jnp.abs(x).sum() * self.scale


class Block(NamedTuple):
    norm: Norm
    up: dict
    down: dict

    def __call__(self, x):
        return x + jnp.tanh(self.norm(x) @ self.up["kernel"]) @ self.down["kernel"]


@pytest.mark.parametrize("is_closed_over", [False, True])
def test_without_scopes_the_paths_of_weights_name_the_modules(is_closed_over):
    model = {"layers": [Block(Norm(random(4)), {"kernel": random(4, 6)}, {"kernel": random(6, 4)}) for _ in range(2)]}

    def function(model, x):
        for layer in model["layers"]:
            x = layer(x)
        return x

    if is_closed_over:
        run = recorded(jax.jit(lambda x: function(model, x)), random(3, 4))
    else:
        run = recorded(function, model, random(3, 4))

    # The norm has abs, sum, div and mul. The block itself has the tanh and the residual sum.
    first = ["layers.0.norm"] * 4 + ["layers.0.up", "layers.0", "layers.0.down", "layers.0"]
    assert list(run.ops["module"][:9]) == [*first, "layers.1.norm"]
    assert run.summary.parameters == 2 * (4 + 4 * 6 + 6 * 4)


def test_a_weight_on_the_left_is_split_like_any_other():
    def function(params, x):
        return jax.vmap(lambda row: params["down"] @ jnp.tanh(params["up"] @ row))(x)

    arguments = {"up": random(6, 4), "down": random(5, 6)}, random(3, 4)
    compiled = neuronscope.trace(function, arguments, tp=2)
    with neuronscope.profile(advice=False) as run:
        np.testing.assert_allclose(compiled(*arguments), function(*arguments), rtol=1e-4)

    assert list(run.ops.query("model_flops > 0")["flops"]) == [2 * 3 * 4 * 6 // 2, 2 * 3 * 6 * 5 // 2]
