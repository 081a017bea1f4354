"""LoRA on any model, and its two exact averages."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import fedfusion_jax as ff
from fedfusion_jax.models.dataflow import equations
from tests.support import KEY, Tiny, assert_close, blobs

DATA, SGD = blobs([6, 12, 0, 9]), optax.sgd(0.5)
MODEL = ff.lora(Tiny(0.0), 2)
FIRST = ff.init(KEY, ff.fedavg(MODEL, SGD), DATA).variables


class Mixed(nn.Module):
    """Dense layers in attention, in a scan and in the open, and a convolution."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (2,), name="conv")(nn.Dense(4, name="plain")(x[..., None]))
        x = nn.RNN(nn.SimpleCell(4, name="cell"))(nn.MultiHeadAttention(2, name="attention")(x))
        return nn.Dense(3, name="last")(x[:, -1])


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.plain, self.last = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.last(jnp.tanh(self.plain(x)))


def summed(variables):
    """The plain model whose kernels are W + AB, with any residual."""
    flat = flatten_dict(variables)
    for path in [path[1:-1] for path in flat if path[-1] == "lora_a"]:
        change = flat.pop(("params", *path, "lora_a")) @ flat.pop(("params", *path, "lora_b"))
        kernel = flat["params", *path, "kernel"] + flat.pop(("residuals", *path, "kernel"), 0)
        flat["params", *path, "kernel"] = kernel + change.reshape(kernel.shape)
    return unflatten_dict(flat)


@pytest.mark.parametrize(
    ("module", "layers"),
    [(Mixed(), {"plain", "query", "key", "value", "out", "i", "h"}), (Nnx, {"plain"})],
)
def test_outputs_and_gradients_are_those_of_the_summed_kernels(module, layers):
    x, rng, plain = DATA.train.x[:3], np.random.default_rng(0), ff.adapt(module)
    model = ff.lora(plain, 2)
    shapes = jax.eval_shape(model.init, KEY, x)
    assert {path[-2] for path in flatten_dict(shapes) if path[-1] == "lora_b"} == layers
    moving = flatten_dict(shapes).keys() - model.anatomy(x).fixed
    assert {path[-2] for path in moving if "lora" not in path[-1]} == {"last"}
    variables = jax.tree.map(lambda like: rng.normal(0, 0.4, like.shape).astype("f"), shapes)
    ours = jax.value_and_grad(
        lambda v: jnp.sin(model.train(v, x, x[:, 0] < 99, KEY, None)[0]).sum()
    )
    theirs = jax.value_and_grad(lambda v: jnp.sin(plain.predict(summed(v), x)).sum())
    assert_close(*jax.jit(lambda v: (ours(v), theirs(v)))(variables), 1e-4)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_no_client_forms_a_kernel_of_its_own(dtype):
    algorithm = ff.fedavg(ff.lora(ff.adapt(ff.models.MLP(3, "none"), dtype=dtype), 2), SGD)
    state = jax.eval_shape(lambda: ff.init(KEY, algorithm, DATA))
    play = ff.make_round(algorithm, clients_per_round=3, placement=ff.Placement(chunk=3))
    traced = jax.make_jaxpr(lambda state: play(state, DATA)[0].variables)(state)
    used, _ = jax.interpreters.partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    loops = (step for step in equations(used) if step.primitive.name == "while")
    inner = [step for loop in loops for step in equations(loop.params["body_jaxpr"].jaxpr)]
    shapes = {result.aval.shape for step in inner for result in step.outvars}
    assert (3, 128, 2) in shapes and (3, 128, 128) not in shapes


def test_it_starts_as_the_base_and_holds_batch_norm():
    base = ff.init(KEY, ff.fedavg(Tiny(0.0), SGD), DATA).variables
    assert_close(summed(FIRST), base, 0)
    fixed = {path[1] for path in MODEL.anatomy(DATA.train.x).fixed if path[0] == "batch_stats"}
    wider = ff.lora(Tiny(), 2, trainable="odd").anatomy(DATA.train.x).fixed
    assert (fixed, wider) == ({"odd"}, (("params", "Dense_0", "kernel"),))


def _report_models(cohort, state, key):
    return ff.Aggregate(cohort.shares, {"models": cohort.models["params"]}), state


@pytest.mark.parametrize("factory", [ff.fedavg, ff.ffa_lora, ff.fedex_lora])
def test_only_the_exact_methods_give_the_mean_of_the_clients_kernels(factory):
    aggregator = ff.Aggregator(lambda setup: (), _report_models)
    algorithm = factory(MODEL, SGD, batch_size=3, aggregator=aggregator)
    state, play = ff.init(KEY, algorithm, DATA), jax.jit(ff.make_round(algorithm))
    for _ in range(2):
        before, (state, info) = state.variables, play(state, DATA)
    kernels = []
    for client in range(4):
        own = jax.tree.map(lambda x, client=client: x[client], {"params": info.models})
        kernels.append(summed(unflatten_dict(flatten_dict(before) | flatten_dict(own))))
    mean = np.average([x["params"]["Dense_0"]["kernel"] for x in kernels], 0, [6, 12, 0, 9])
    error = np.abs(summed(state.variables)["params"]["Dense_0"]["kernel"] - mean).max()
    assert error > 1e-3 if factory is ff.fedavg else error < 1e-6

    a, b, output, residual = 4 * 2, 2 * 5, 5 * 3 + 3, 4 * 5
    up = b + output + a * (factory is not ff.ffa_lora)
    down = up + residual * (factory is ff.fedex_lora)
    assert (info.bytes_up, info.bytes_down) == (3 * 4 * up, 3 * 4 * down)
    if factory is ff.fedex_lora:  # which tests the sum, and goes on from it
        x, again = DATA.test.x, ff.init(KEY, algorithm, DATA, state.variables).variables
        expected = Tiny().apply(summed(state.variables), x, False)
        for variables in (state.variables, again):
            assert_close(jax.jit(algorithm.model.predict)(variables, x), expected)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ff.fedavg(ff.lora(ff.models.Linear(3), 2), SGD), "no dense layer"),
        (lambda: ff.fedavg(ff.lora(Tiny(), 6), SGD), "only 4 inputs and 5 outputs"),
        (lambda: ff.fedavg(ff.lora(Tiny(), 0), SGD), "rank must be"),
        (lambda: ff.fedavg(ff.lora(Tiny(), 2, layers="query"), SGD), "matches none"),
        (lambda: ff.ffa_lora(Tiny(), SGD), "Add --lora"),
        (lambda: ff.fedex_lora(Tiny(), SGD), "needs the adapters"),
        (lambda: ff.fedex_lora(MODEL, SGD, trainable="*/lora_b"), "both factors"),
        (lambda: ff.fedex_lora(MODEL, SGD, aggregator=ff.aggregators.median()), "Use ffa-lora"),
        (lambda: ff.fedex_lora(MODEL, SGD, timing=ff.timing.asynchronous(2)), "one base"),
    ],
)
def test_what_cannot_work_is_refused(build, cause):
    def start(algorithm):
        jax.eval_shape(lambda: ff.make_round(algorithm)(ff.init(KEY, algorithm, DATA), DATA))

    with pytest.raises(ff.InputError, match=cause):
        start(build())
