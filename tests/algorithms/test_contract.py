"""What every algorithm promises. Each is compiled once, for seeds side by side under vmap."""

import json
from collections import namedtuple
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.core.trees import select
from fedfusion_jax.settings.algorithms import build_algorithm
from fedfusion_jax.settings.registry import ALGORITHMS
from tests.support import Tiny, assert_close, blobs

pytestmark = pytest.mark.filterwarnings("ignore:With noise_seed", "ignore:.*drown their updates")
SIZES = [9, 1, 14, 0, 7, 5]
KEYS = np.asarray(jax.random.key_data(jax.random.split(jax.random.key(1), 2)))
Lane = namedtuple("Lane", "seed compressed fill")
LANES = [Lane(0, False, 0.0), Lane(1, True, 0.0), Lane(1, False, 0.0)]
MODEL, TOP_K = ff.adapt(Tiny()), ff.uplinks.topk(0.5)
ADAPTED = ff.lora(MODEL, 2)
SILENT = ("local", "centralized")  # which send nothing, and refuse compression
OPTIONS = {
    "fedfusion": ":max_steps=25",
    "dp-fedavg": ":noise=0.01,noise_seed=0",
    "fedbuff": ":concurrency=2",
    "fedasync": ":concurrency=3",
    "ifca": ":aggregator=median",
    "fedfusion-personal": ":aggregator=median,components=3",
}
FORMER_PLUS = "fedfusion-plus:freeze_round=2,server=fedavgm,server_lr=0.5,target=none"
SPECS = [name + OPTIONS.get(name, "") for name in ALGORITHMS] + [
    "fedavg:norm_stats=frozen,freeze_round=2,client=fednova,server=fedyogi",
    "trimmed-mean:trim=0.3,norm_stats=pooled,client=scaffold",
    FORMER_PLUS,
    "fedbn:server=fedavgm,smoothing=0.5",
]
RELEASED = json.loads((Path(__file__).parents[1] / "released/numbers.json").read_text())
"""What commit ab6e3fd gives for the first key."""
RELEASED[FORMER_PLUS] = RELEASED.pop("fedfusion-plus:freeze_round=2")
CORRECTED = [spec for spec in SPECS if "trimmed-mean" in spec]  # it trimmed nothing from so few
CORRECTED += ["fedfusion-plus"]  # it has another server now
FORMAT_3 = json.loads(
    (Path(__file__).parents[1] / "released/format_3/expected/numbers.json").read_text()
)
"""What commit 08d4820 gives for the first key."""
CHANGED_SINCE_FORMAT_3 = {
    spec: {"variables", "weights", "train_loss", "test_loss", "client_accuracy_mean"}
    for spec in ("fedfusion-plus", "fedfusion-auto")  # their screening and their target
}
"""By spec, the outputs that no longer match `FORMAT_3`. CHANGELOG.md gives the reason for each."""


def stacked(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def build(spec, compressed):
    """Compression is switched by an array, so that one program serves with it and without."""

    def send(update, owed, local):
        message, after = TOP_K.update(update, owed, local)
        sent, owed = select(compressed, (message.update, after), (update, owed))
        return message._replace(update=sent), owed

    uplink = {} if spec in SILENT else {"uplink": TOP_K._replace(update=send)}
    model = ADAPTED if spec.endswith("-lora") else MODEL
    return build_algorithm(spec, model, optax.sgd(0.05, momentum=0.9), {"batch_size": 4, **uplink})


def three_rounds(spec):
    """`(lanes, folder) -> (states, history)`. With a folder, each round resumes from a file."""
    read = {"test_loss", "clients", "weights", "dropped", "diverged"}
    read |= {*RELEASED.get(spec, ()), *FORMAT_3.get(spec, ())}
    first = jax.jit(jax.vmap(lambda key, data: ff.init(key, build(spec, True), data)))
    chex.clear_trace_counter()

    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(n=1)
    def one_round(state, data, compressed):
        options = {"clients_per_round": 4, "placement": ff.Placement(chunk=4)}
        state, history = ff.simulate(build(spec, compressed), state, data, 1, **options)
        return state, {name: getattr(history, name)[0] for name in read - {"variables"}}

    def play(lanes, folder=None):
        data = stacked([blobs(SIZES, fill=lane.fill) for lane in lanes])
        keys = jax.random.wrap_key_data(np.array([KEYS[lane.seed] for lane in lanes]))
        states, history = [first(keys, data)], []
        for _ in range(3):
            if folder:
                ff.save_state(folder / "state", states[-1])
                states[-1] = ff.load_state(folder / "state", first(keys[::-1], data))
            state, info = one_round(states[-1], data, np.array([x.compressed for x in lanes]))
            states, history = [*states, state], [*history, info]
        return [state.replace(key=None) for state in states], stacked(history, axis=1)

    return play


def lane_of(tree, at):
    return jax.tree.map(lambda x: np.asarray(x)[at], tree)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("spec", SPECS)
def test_contract(spec, tmp_path):
    algorithm, play = build(spec, True), three_rounds(spec)
    states, history = play(LANES)
    chex.assert_trees_all_equal_structs(*states)
    chex.assert_trees_all_equal_shapes_and_dtypes(*states)
    assert not history["dropped"].any() and not history["diverged"].any()
    assert (history["test_loss"][:, -1] < history["test_loss"][:, 0]).all()
    for lane, done in np.ndindex(len(LANES), 3):
        clients, weights = history["clients"][lane, done], history["weights"][lane, done]
        anyone = np.isin(clients, [-1, 0, 1, 2, 4, 5]).any()  # a private cohort may be empty
        assert weights.min() >= 0 and weights.sum() == pytest.approx(int(anyone), abs=1e-5)
        if not algorithm.pools_clients:
            assert algorithm.aggregator.private or algorithm.timing or len(set(clients)) == 4
            assert weights[clients == 3].sum() == 0
            idle = lane, np.setdiff1d(range(6), clients)
            chex.assert_trees_all_equal(*(lane_of(x.clients, idle) for x in states[done:][:2]))

    last = states[-1]
    assert_close(play(LANES, tmp_path)[0][-1], last, 0)
    assert_close(play([lane._replace(fill=np.nan) for lane in LANES])[0][-1], last, 0)
    assert_close(lane_of(play(LANES[::-1])[0][-1], np.s_[::-1]), last, 1e-4)
    compressed, whole = (flat(lane_of(last.variables, at)) for at in (1, 2))
    assert np.allclose(compressed, whole, atol=1e-6) == (spec in SILENT)
    found = lane_of(history, 0) | {"variables": flat(lane_of(last.variables, 0))}
    for name, expected in ({} if spec in CORRECTED else RELEASED.get(spec, {})).items():
        assert_close(found[name].ravel(), np.array(expected), 1e-4)
    for name in FORMAT_3.get(spec, {}).keys() - CHANGED_SINCE_FORMAT_3.get(spec, set()):
        np.testing.assert_allclose(
            found[name].ravel(), FORMAT_3[spec][name], rtol=1e-4, atol=1e-4, err_msg=name
        )


@pytest.mark.thorough
@pytest.mark.parametrize("spec", SPECS)
def test_a_seed_alone_ends_as_it_does_under_vmap(spec):
    together, data = lane_of(three_rounds(spec)(LANES)[0][-1], 1), blobs(SIZES)
    algorithm = build(spec, True)
    one_round = jax.jit(ff.make_round(algorithm, clients_per_round=4))
    state = ff.init(jax.random.wrap_key_data(KEYS[1]), algorithm, data)
    for _ in range(3):
        state, _ = one_round(state, data)
    assert_close(together.variables, state.variables, 1e-3)
    # A cosine of a tiny update, as fedfusion-auto remembers, magnifies rounding.
    loose = spec in ("fedfusion-auto", "fedfusion-plus")
    assert_close(together, state.replace(key=None), 1e-2 if loose else 1e-3)


def test_every_released_algorithm_is_compared():
    assert RELEASED.keys() | FORMAT_3.keys() <= set(SPECS)
