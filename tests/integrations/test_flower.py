import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp.strategy import FedAvg

from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations import weighing
from fedfusion_jax.integrations.flower import FedFusion
from tests.integrations.cohorts import EXPECTED, SETTINGS, cohort, weighted_mean

LAUNCH = Path(__file__).parents[2] / "examples" / "flower" / "launch.py"


def message(node, **payload):
    return Message(metadata=Metadata(1, "id", node, 0, "request", "", 0.0, 1e9, "train"), **payload)


def record(model):
    return ArrayRecord({name: Array(tensor) for name, tensor in model.items()})


def reply(node, model, examples=10):
    metrics = MetricRecord({"num-examples": examples, "loss": float(node)})
    return message(node, content=RecordDict({"arrays": record(model), "metrics": metrics}))


def healthy():
    return [reply(node, model) for node, model in enumerate(cohort())]


def unusable():
    model = cohort()[0]
    cut = reply(18, model)
    cut.content["arrays"]["3.bias"].data = b"\x93NUMPY"
    return [
        message(10, error=Error(1, "out of memory")),
        message(11, content=RecordDict()),
        message(12, content=RecordDict({"arrays": record(model)})),
        reply(13, {}),
        reply(14, model, examples=0),
        reply(15, model, examples=[1, 2]),
        reply(16, {**model, "3.bias": np.full(10, np.nan, np.float32)}),
        reply(17, {**model, "1.running_var": -model["1.running_var"]}),
        reply(20, {**model, "3.bias": np.full(10, np.inf, np.float32)}),
        reply(21, {**model, "1.running_mean": model["1.running_mean"] * np.float32(1e20)}),
        cut,
    ]


def test_replies_are_fused_and_metrics_are_fedavgs():
    strategy = FedFusion(settings=SETTINGS)
    arrays, metrics = strategy.aggregate_train(1, healthy())
    nodes, diagnostics = strategy.history[1]
    weights = diagnostics.weights[np.argsort(nodes)]
    np.testing.assert_allclose(weights, EXPECTED, atol=0.01)
    expected = weighted_mean(cohort(), weights, "0.weight")
    np.testing.assert_allclose(arrays["0.weight"].numpy(), expected, atol=1e-6)
    assert list(arrays) == list(cohort()[0])
    assert arrays["1.num_batches_tracked"].numpy().dtype == np.int64
    assert metrics["loss"] == pytest.approx(FedAvg().aggregate_train(1, healthy())[1]["loss"])


def test_bad_replies_and_the_order_of_arrival_change_nothing():
    strategy = FedFusion(settings=SETTINGS)
    other = reply(19, {**cohort()[0], "3.bias": np.zeros(3, np.float32)})
    expected, _ = strategy.aggregate_train(1, healthy())
    arrays, _ = strategy.aggregate_train(1, iter([other, *unusable(), *healthy()[::-1]]))
    assert sorted(strategy.history[1].nodes) == [0, 1, 2, 3, 4]
    np.testing.assert_equal(arrays.to_numpy_ndarrays(), expected.to_numpy_ndarrays())


def test_a_round_without_usable_replies_keeps_the_model():
    strategy = FedFusion(settings=SETTINGS)
    assert strategy.aggregate_train(1, []) == (None, None)
    assert strategy.aggregate_train(2, unusable()) == (None, None)
    assert strategy.history == {}


def test_evaluation_survives_bad_replies():
    assert FedFusion().aggregate_evaluate(1, unusable()[:3]) is None
    metrics = FedFusion().aggregate_evaluate(1, [*unusable()[:3], *healthy()])
    assert metrics["loss"] == pytest.approx(2)


def test_a_metric_is_averaged_over_the_replies_that_have_it():
    replies = [reply(node, cohort()[node], examples) for node, examples in enumerate([10, 30, 60])]
    replies[0].content["metrics"].update({"auc": 1.0, "recall": [0.0, 4.0], "ragged": [1.0]})
    replies[1].content["metrics"].update({"auc": 0.6, "recall": [4.0, 4.0], "ragged": [1.0, 2.0]})
    strategy = FedFusion(settings=SETTINGS)
    for metrics in strategy.aggregate_train(1, replies)[1], strategy.aggregate_evaluate(1, replies):
        assert dict(metrics) == {"loss": 1.5, "auc": pytest.approx(0.7), "recall": [3.0, 4.0]}


@pytest.mark.parametrize("sent", [True, False])
def test_a_mask_that_was_sent_or_is_shared_comes_back(sent):
    mask = np.array([0, -np.inf], np.float32)
    models = [{**model, "mask": mask} for model in cohort()]
    strategy = FedFusion(fraction_train=0.0, settings=SETTINGS)
    strategy.configure_train(1, record(models[0] if sent else {}), ConfigRecord(), None)
    models[2]["mask"] = -mask
    arrays, _ = strategy.aggregate_train(1, [reply(*pair) for pair in enumerate(models)])
    np.testing.assert_equal(arrays["mask"].numpy(), mask)
    assert sorted(strategy.history[1].nodes) == [0, 1, 3, 4]


def test_a_changing_cohort_compiles_once():
    strategy = FedFusion(settings=SETTINGS)
    alone, _ = strategy.aggregate_train(1, healthy()[:1])
    np.testing.assert_equal(alone.to_numpy_ndarrays(), list(cohort()[0].values()))
    with jax.no_tracing():
        for number, size in enumerate([2, 5, 16, 9], 2):
            strategy.aggregate_train(number, (healthy() * 4)[:size])
    assert [len(fused.nodes) for fused in strategy.history.values()] == [1, 2, 5, 16, 9]


def test_larger_cohorts_are_padded_to_powers_of_two(monkeypatch):
    def stop(key, blocks, sizes, settings):
        raise LookupError(f"{len(sizes)} rows, {np.count_nonzero(sizes)} present")

    monkeypatch.setattr(weighing, "_fusion_weights", stop)
    for size, rows in [(17, 32), (32, 32), (33, 64)]:
        with pytest.raises(LookupError, match=f"{rows} rows, {size} present"):
            FedFusion().aggregate_train(1, (healthy() * 7)[:size])


def test_a_model_without_normalisation_is_refused_before_training():
    with pytest.raises(InputError, match="normalisation"):
        FedFusion().configure_train(1, record({"kernel": np.ones((2, 2))}), ConfigRecord(), None)


def test_the_example_finishes_on_flowers_processes_when_a_client_is_stopped():
    pytest.importorskip("torch")
    arguments = "--strategies fedfusion --groups 2 1 --rounds 2 --kill-after 1 --gently"
    command = [sys.executable, LAUNCH, *arguments.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=600)
        finally:
            process.terminate()  # the launcher then ends Flower's processes
    assert process.returncode == 0
    rounds = re.findall(r"(\d+) replies, accuracy ([\d.]+)", output)
    assert [replies for replies, _ in rounds] == ["3", "2"]
    assert float(rounds[-1][1]) > 60  # either group alone has half of the classes
