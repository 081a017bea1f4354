"""A run's note on what its server learns covers everything that the clients send."""

import jax
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.engine.disclosures import describe_disclosures
from fedfusion_jax.round.first_state import _blank_message
from fedfusion_jax.settings.algorithms import build_algorithm
from fedfusion_jax.settings.registry import PARTS
from tests.support import KEY, blobs

DATA, MODEL = blobs([6] * 4), ff.adapt(ff.models.MLP(3, norm="layer"))


def build_algorithm_and_state(spec):
    algorithm = build_algorithm(spec, MODEL, optax.sgd(0.1), {}, rounds=2)
    return algorithm, jax.eval_shape(lambda: ff.init(KEY, algorithm, DATA))


@pytest.mark.parametrize(
    ("spec", "phrases"),
    [
        ("fedavg", ["numbers of examples", "training loss"]),
        ("fedfusion-auto", ["class counts of all", "adjusted its logits", "means and variances"]),
        ("fedavg:sampler=power-of-choice,client=scaffold+fednova", ["candidate", "variate", "far"]),
        ("ifca", ["which cluster"]),
        ("fedfusion-personal", ["sketches"]),
        ("oracle", ["each client's label counts"]),
        ("centralized", ["every client's examples"]),
    ],
)
def test_the_note_names_what_the_server_learns(spec, phrases):
    algorithm, state = build_algorithm_and_state(spec)
    (note,) = describe_disclosures("it", algorithm, state.anatomy)
    assert [phrase for phrase in phrases if phrase not in note] == []
    assert ("class counts" in note) == (spec == "fedfusion-auto")


def test_every_client_that_sends_a_message_declares_it():
    senders = {}
    for name in PARTS["client"].keys() - {"short-steps"}:  # which needs BatchNorm
        algorithm, state = build_algorithm_and_state(f"fedavg:client={name}")
        if _blank_message(algorithm, state, DATA):
            senders[name] = bool(algorithm.client.discloses)
    assert senders == {"scaffold": True, "fednova": True}
