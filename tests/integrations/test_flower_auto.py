from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

pytest.importorskip("flwr")

from flwr.app import ConfigRecord
from flwr.supercore.task_identity import TaskIdentity

from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.flower import FedFusionAuto
from tests.integrations.test_flower import record, reply

CLASSES = {node: [0, 1] for node in range(900, 916)} | {7: [2, 3], 8: [4, 5]}
"""More nodes than the first arrays hold. Two are rare."""
GRID = SimpleNamespace(get_node_ids=lambda: list(CLASSES))
START = {
    "norm.weight": np.ones(4),
    "norm.bias": np.zeros(4),
    "head.weight": np.zeros((6, 4)),
    "head.bias": np.zeros(6),
}


@pytest.fixture(autouse=True)
def identity(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def trained(node):
    """One step of softmax regression on features that are all 1."""
    error = np.eye(6)[CLASSES[node]].mean(0) - softmax(START["head.bias"])
    return START | {"head.bias": error, "head.weight": np.outer(error, np.ones(4))}


def play(strategy, number, nodes=None):
    grid = SimpleNamespace(get_node_ids=lambda: nodes) if nodes else GRID
    messages = strategy.configure_train(number, record(START), ConfigRecord(), grid)
    chosen = [message.metadata.dst_node_id for message in messages]
    arrays, _ = strategy.aggregate_train(number, [reply(node, trained(node)) for node in chosen])
    return chosen, arrays["head.bias"].numpy()


def test_it_meets_every_node_then_chooses_and_weighs_to_cover_the_classes():
    strategy = FedFusionAuto(fraction_train=0.01, min_train_nodes=6)
    seen = [play(strategy, 3, list(CLASSES)[:6])[0], play(strategy, 5)[0], play(strategy, 6)[0]]
    assert sorted(np.ravel(seen)) == sorted(CLASSES)
    for node, estimate in strategy.estimates.items():
        np.testing.assert_allclose(estimate.label_mix, np.eye(6)[CLASSES[node]].mean(0), atol=1e-6)
        assert (estimate.replies, estimate.credibility) == (1, 1)
    chosen, bias = play(strategy, 7)
    assert {7, 8} < set(chosen)
    np.testing.assert_allclose(bias, 0, atol=0.01)  # by FedAvg's weights it would be 1/6
    assert 7 not in play(strategy, 9, [node for node in CLASSES if node != 7])[0]


def test_a_model_without_a_known_output_layer_is_refused_before_training():
    model = record({name: START[name] for name in ("norm.weight", "norm.bias")})
    with pytest.raises(InputError, match=r"output_layer=\(bias, kernel\)"):
        FedFusionAuto().configure_train(1, model, ConfigRecord(), GRID)
