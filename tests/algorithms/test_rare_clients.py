"""fedfusion-auto keeps an honest client that alone holds some classes."""

import jax
import numpy as np
import optax
import pytest

import fedfusion_jax as ff

RARE_CLIENT, ROUND_COUNT = 19, 60


@pytest.mark.parametrize(
    ("cohort_size", "options"), [(20, {}), (4, {"sampler": ff.samplers.uniform()})]
)
def test_a_rare_client_never_gets_less_than_its_fedavg_weight(cohort_size, options):
    dataset = ff.load("digits")
    algorithm = ff.fedfusion_auto(ff.models.MLP(10), optax.sgd(0.01, 0.9), batch_size=8, **options)

    @jax.jit
    def train(key, data):
        state = ff.init(key, algorithm, data)
        return ff.simulate(algorithm, state, data, ROUND_COUNT, clients_per_round=cohort_size)[1]

    for seed in (0, 2):
        data = ff.federate(dataset, "groups:11,4,2,2,1", None, 24, seed)
        history = jax.device_get(train(jax.random.key(seed), data))
        assert history.weights[history.clients == RARE_CLIENT].min() > 0.99 / cohort_size
        rare_classes = np.flatnonzero(data.label_counts[RARE_CLIENT])
        assert history.class_accuracy[-1, rare_classes].mean() > 0.4  # 0 if it is silenced
        assert history.test_accuracy[-1] > history.test_accuracy.max() - 0.04
