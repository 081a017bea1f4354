"""The simulator against PyTorch, and the benchmark's PyTorch contenders against each other."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import fedfusion_jax as ff
from experiments.benchmark import encoder
from experiments.benchmark.contenders.ours import _algorithm
from experiments.benchmark.flax_networks import StockCNN, StockMLP
from experiments.benchmark.work import Work
from fedfusion_jax.core.federation import Examples
from fedfusion_jax.round.batches import Recipe, Shard, batch_rows, split_client_key
from fedfusion_jax.round.play import round_keys

torch = pytest.importorskip("torch")

from experiments.benchmark.contenders import pytorch_vmap  # noqa: E402
from experiments.benchmark.contenders.pytorch_ordinary import play_round  # noqa: E402
from experiments.benchmark.pytorch_networks import build, trained  # noqa: E402
from experiments.benchmark.pytorch_trainer import Trainer  # noqa: E402

SIZES = (37, 16, 5, 22)  # a short last batch, an exact fit, less than a batch
RECIPE = Recipe(epochs=2, batch_size=16)
LAYERS = {"conv1": 0, "norm1": 1, "conv2": 4, "norm2": 5, "dense1": 9, "output": 11}
NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def as_state_dict(variables):
    state = {}
    for (_, layer, name), value in jax.tree.leaves_with_path(variables):
        value = np.array(value)
        value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
        state[f"{LAYERS[layer.key]}.{NAMES.get(name.key, name.key)}"] = torch.tensor(value)
    return state


def batches(state, data, client):
    """The rows of the client's batches in the coming round."""
    seed, _ = split_client_key(jax.random.fold_in(round_keys(state)[1], client))
    shard = Shard(data.train, data.train.start[client], data.train.size[client])
    for step in range(RECIPE.epochs * -(-SIZES[client] // RECIPE.batch_size)):
        rows, mask = jax.jit(batch_rows, static_argnums=0)(RECIPE, shard, seed, step)
        yield np.asarray(rows)[np.asarray(mask)]


def train_in_pytorch(start, x, y, client_batches):
    network = build("cnn", (28, 28, 1)).double()
    network.load_state_dict(start)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    for rows in client_batches:
        norms = [(network[1], len(rows) * 28 * 28), (network[5], len(rows) * 14 * 14)]
        kept = [0.9 * norm.running_var for norm, _ in norms]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
        for (norm, values), old in zip(norms, kept, strict=True):
            # PyTorch adds the unbiased variance of the batch, and Flax the plain one.
            norm.running_var = old + (norm.running_var - old) * (values - 1) / values
    return network.state_dict()


def test_three_rounds_of_fedavg_match_a_pytorch_loop():
    digits, rng = ff.load("digits"), np.random.default_rng(0)
    images = np.pad(digits.x[:80].repeat(3, 1).repeat(3, 2), ((0, 0), (2, 2), (2, 2), (0, 0)))
    # Noise breaks the ties in max-pooling, which rounding would settle differently on each side.
    images = (images / images.max() + rng.normal(0, 0.1, images.shape)).astype(np.float32)
    columns = images, digits.y[:80], rng.permutation(80), np.cumsum((0, *SIZES[:-1])), SIZES
    train = Examples(*map(jnp.asarray, columns))
    data = ff.FederatedData(train, train, jnp.zeros((len(SIZES), 10), int))
    optimizer = optax.sgd(0.01, momentum=0.9)
    algorithm = ff.fedavg(ff.models.CNN(10), optimizer, local_epochs=2, batch_size=16)
    state, play = ff.init(jax.random.key(0), algorithm, data), jax.jit(ff.make_round(algorithm))

    x, y = torch.tensor(images).permute(0, 3, 1, 2).double(), torch.tensor(digits.y[:80]).long()
    first = expected = as_state_dict(state.variables)
    for _ in range(3):
        models = [train_in_pytorch(expected, x, y, batches(state, data, k)) for k in range(4)]
        expected = {
            name: sum(size * model[name] for size, model in zip(SIZES, models, strict=True)) / 80
            for name in first
        }
        state, _ = play(state, data)

    for name, found in as_state_dict(state.variables).items():
        np.testing.assert_allclose(found, expected[name], rtol=0, atol=1e-4, err_msg=name)
        if name not in ("0.bias", "4.bias"):  # BatchNorm cancels these, so they have no gradient
            assert (found - first[name]).abs().max() > 1e-3, name


@pytest.mark.parametrize(
    ("model", "module"),
    [
        ("mlp", ff.models.MLP),
        ("mlp", StockMLP),
        ("cnn", ff.models.CNN),
        ("stock-cnn", StockCNN),
        ("resnet18", ff.models.ResNet18),
    ],
)
def test_the_benchmarks_networks_have_the_same_sizes(model, module):
    ours = jax.eval_shape(module(10).init, jax.random.key(0), jnp.zeros((1, 28, 28, 1)))
    theirs = build(model, (28, 28, 1)).parameters()
    assert sorted(p.numel() for p in theirs) == sorted(
        leaf.size for leaf in jax.tree.leaves(ours["params"])
    )


def test_the_benchmarks_encoders_train_arrays_of_the_same_sizes(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setitem(encoder.CONFIG, "num_hidden_layers", 1)
    model, x = _algorithm(Work(encoder.NAME)).model, jnp.ones((1, 4), jnp.int32)
    shapes = flatten_dict(jax.eval_shape(model.init, jax.random.key(0), x))
    ours = [shapes[path].size for path in shapes.keys() - model.anatomy(x).fixed]
    assert sorted(p.numel() for p in trained(build(encoder.NAME, (4,)))) == sorted(ours)


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet18"])
def test_tuned_pytorch_trains_as_the_ordinary_loop_does(model):
    torch.manual_seed(0)
    work = Work(model, epochs=1 if model == "resnet18" else 2, batch_size=8)
    clients = [(torch.randn(n, 8, 8, 1).double(), torch.randint(10, (n,))) for n in (13, 8)]
    ordinary = build(model, (8, 8, 1)).double()
    tuned = copy.deepcopy(ordinary)
    trainer = Trainer(tuned, work)

    torch.manual_seed(1)
    loss = play_round(ordinary, [(x.permute(0, 3, 1, 2), y) for x, y in clients], work)
    torch.manual_seed(1)
    average = torch.empty_like(trainer.flat)
    assert trainer.accumulate(trainer.flat.clone(), clients, 21, average) == pytest.approx(loss)
    trainer.flat.copy_(average)
    for name, found in tuned.state_dict().items():
        torch.testing.assert_close(found, ordinary.state_dict()[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_vmapped_pytorch_trains_as_the_ordinary_loop_does(model):
    torch.manual_seed(0)
    work = Work(model, epochs=3, batch_size=8)  # one batch, so that its order does not matter
    x, y = torch.randn(3, 8, 1, 8, 8).double(), torch.randint(10, (3, 8))
    ordinary = build(model, (8, 8, 1)).double()
    mapped = copy.deepcopy(ordinary)
    loss = play_round(ordinary, list(zip(x, y, strict=True)), work)
    assert pytorch_vmap.play_round(mapped, x, y, work) == pytest.approx(loss)
    torch.testing.assert_close(mapped.state_dict(), ordinary.state_dict(), rtol=0, atol=1e-5)
