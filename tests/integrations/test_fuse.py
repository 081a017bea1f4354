import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, strategies as st

import fedfusion_jax as ff
from fedfusion_jax.core import trees
from fedfusion_jax.integrations import fuse
from fedfusion_jax.integrations.averaging import average
from fedfusion_jax.integrations.in_memory import _client
from fedfusion_jax.round.play import round_keys
from tests.integrations.cohorts import EXPECTED, SETTINGS, WIDTH, cohort, weighted_mean


def test_two_groups_get_the_weights_of_the_formula():
    models = cohort()
    fused, diagnostics = fuse(models, settings=SETTINGS)
    np.testing.assert_allclose(diagnostics.weights, EXPECTED, atol=0.01)
    assert diagnostics.warning is None
    assert list(fused) == list(models[0])
    expected = weighted_mean(models, diagnostics.weights, "0.weight")
    np.testing.assert_allclose(fused["0.weight"], expected, atol=1e-6)
    assert fused["1.num_batches_tracked"] == 14  # 10 + 10 · 0.354
    np.testing.assert_equal(models, cohort())


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_infinities_pass_only_where_all_clients_share_them(dtype):
    mask = np.triu(np.full((3, 3), -np.inf), 1).astype(dtype)
    models = [{**model, "mask": mask} for model in cohort()]
    assert fuse(models, settings=SETTINGS)[0]["mask"].tobytes() == mask.tobytes()
    for at in (0, 3):
        odd = [*models[:at], {**models[at], "mask": np.full_like(mask, -np.inf)}, *models[at + 1 :]]
        with pytest.raises(ff.InputError, match=rf"models\[{at}\]: tensor 'mask'"):
            fuse(odd, settings=SETTINGS)


def test_a_client_without_examples_changes_nothing():
    models = cohort()
    broken = {name: tensor * np.float32("nan") for name, tensor in models[0].items()}
    broken["1.num_batches_tracked"] = np.array(999)
    fused, diagnostics = fuse([broken, *models], [0, 1, 1, 1, 1, 1], settings=SETTINGS)
    assert (diagnostics.weights[0], diagnostics.main_components[0]) == (0, -1)
    for name, tensor in fuse(models, settings=SETTINGS)[0].items():
        np.testing.assert_allclose(fused[name], tensor, atol=1e-4)


def test_pytorch_bfloat16_comes_back_as_it_went_in():
    torch = pytest.importorskip("torch")
    models = [{name: torch.from_numpy(t) for name, t in model.items()} for model in cohort()]
    models = [{n: t.bfloat16() if t.ndim else t for n, t in model.items()} for model in models]
    fused, diagnostics = fuse(models, settings=SETTINGS)
    for name, tensor in models[0].items():
        assert (fused[name].dtype, fused[name].shape) == (tensor.dtype, tensor.shape)
    pairs = zip(diagnostics.weights, models, strict=True)
    exact = sum(weight * model["0.weight"].double() for weight, model in pairs)
    torch.testing.assert_close(fused["0.weight"].double(), exact, rtol=2**-8, atol=1e-6)


def test_an_nnx_state_updates_its_module():
    def module(source):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        model.layers[0].mean[...] = jnp.asarray(source["1.running_mean"])
        return model

    modules = [module(source) for source in cohort()]
    fused, diagnostics = fuse(map(nnx.state, modules), settings=SETTINGS)
    nnx.update(modules[0], fused)
    expected = weighted_mean(cohort(), diagnostics.weights, "1.running_mean")
    np.testing.assert_allclose(modules[0].layers[0].mean[...], expected, atol=1e-6)


@pytest.fixture(scope="module")
def simulated():
    """One round of the simulator: its key, its clients' models and sizes, and its results."""
    rule = ff.aggregators.fusion(SETTINGS)

    def update(cohort, state, key):
        aggregate, state = rule.update(cohort, state, key)
        return aggregate._replace(report={"models": cohort.models, "sizes": cohort.sizes}), state

    data = ff.federate(ff.load("digits"), "groups:4,1")
    model = ff.models.MLP(classes=10, widths=(WIDTH,))
    algorithm = ff.fedavg(model, optax.sgd(0.1), aggregator=rule._replace(update=update))
    start = ff.init(jax.random.key(0), algorithm, data)
    state, info = jax.jit(ff.make_round(algorithm))(start, data)
    stacked = jax.device_get(info.report["models"])
    models = [jax.tree.map(lambda leaf, k=k: leaf[k], stacked) for k in range(5)]
    return round_keys(start)[2], models, np.asarray(info.report["sizes"]), info.weights, state


def test_flax_variables_fuse_as_in_the_simulator(simulated):
    key, models, sizes, weights, state = simulated
    fused, diagnostics = fuse(models, sizes, key=key, settings=SETTINGS)
    assert np.abs(weights - diagnostics.shares).max() > 0.05
    np.testing.assert_allclose(diagnostics.weights, weights, atol=1e-6)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), fused, state.variables)


def test_pytorch_models_fuse_as_in_the_simulator_and_load_strictly(simulated):
    torch = pytest.importorskip("torch")
    key, models, sizes, weights, state = simulated
    (norm,) = state.anatomy.norm_layers

    def network(variables):
        nn = torch.nn
        net = nn.Sequential(nn.Linear(64, WIDTH), nn.BatchNorm1d(WIDTH))
        net[0].weight.data = torch.tensor(np.array(variables["params"]["dense1"]["kernel"]).T)
        names = ("running_mean", "running_var", "bias", "weight")
        for name, path in zip(names, norm.paths, strict=True):
            getattr(net[1], name).data = torch.tensor(np.array(trees.at(variables, path)))
        net[0].bias.data.zero_()
        return net

    dictionaries = [network(model).state_dict() for model in models]
    fused, diagnostics = fuse(dictionaries, sizes, key=key, settings=SETTINGS)
    np.testing.assert_allclose(diagnostics.weights, weights, atol=1e-6)
    loaded = network(models[0])
    loaded.load_state_dict(fused, strict=True)
    torch.testing.assert_close(loaded.state_dict(), network(state.variables).state_dict())


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([1, 2], "5 models but 2"),
        ([0] * 5, "not all 0"),
        ([1, 1, 1, 1, -1], "at least 0"),
        ([1, 1, 1, 1, np.nan], "finite"),
        ("many", "must be numbers"),
    ],
)
def test_bad_example_counts(examples, message):
    with pytest.raises(ff.InputError, match=message):
        fuse(cohort(), examples)


@pytest.mark.parametrize(
    ("models", "message"),
    [([], "no models"), (cohort()[0], "must be a list"), ([object()], "state_dict")],
)
def test_things_that_are_not_models(models, message):
    with pytest.raises(ff.InputError, match=message):
        fuse(models)


@given(
    st.lists(st.floats(0.001, 1), min_size=1, max_size=8),
    st.sampled_from([np.float16, jnp.bfloat16, np.float32, np.float64, np.int32, np.uint32, bool]),
)
def test_the_average_is_the_nearest_value_of_each_dtype(weights, dtype):
    rng = np.random.default_rng(len(weights))
    shared = {"frozen": rng.normal(size=9).astype(np.float32), "id": np.array(2**62 + 1)}
    top = 2 if dtype is bool else 120
    models = [{"x": rng.integers(top, size=6).astype(dtype), **shared} for _ in weights]
    result = average([_client("model", model) for model in models], np.array(weights))
    assert result["x"].dtype == dtype
    exact = weighted_mean(models, weights, "x")
    half_step = 60 * float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.5
    np.testing.assert_allclose(result["x"].astype(float), exact, atol=half_step + 1e-4)
    np.testing.assert_equal({name: result[name] for name in shared}, shared)
