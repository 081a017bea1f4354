import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import fedfusion_jax as ff
from fedfusion_jax.fusion.label_mix import estimate_label_mix
from tests.support import KEY, SLOPE, assert_close, constants, play

SGD = optax.sgd(0.01, momentum=0.9)


def test_a_label_mix_is_the_rise_above_the_absent_classes_if_the_kernel_agrees():
    bias = jnp.array([[5.0, 1, -2, -2, -2]] * 3 + [[0.0] * 5])
    across = jnp.array([0.0, 0, 1, -1, 0])
    partly = 3**0.5 * bias[0] / 38**0.5, 5**0.5 * across / 2**0.5  # 3/8 along the bias
    kernel = jnp.array([[bias[0], 2 * bias[0]], [across, across], partly, [across, across]])
    mix, uniform = np.array([0.7, 0.3, 0, 0, 0]), np.full(5, 0.2)
    expected = np.array([mix, uniform, (mix + uniform) / 2, uniform])
    assert_close(estimate_label_mix(bias, kernel, 0.25), expected)


def test_one_logit_stands_for_two_classes():
    mixes = estimate_label_mix(jnp.array([[2.0], [-1.0]]), jnp.ones((2, 3, 1)), 0.25)
    assert mixes.tolist() == [[0, 1], [1, 0]]


def test_the_output_layer_is_the_last_one_read_whatever_its_name():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm()(nn.Dense(3, name="m")(nn.Dense(3, name="z")(nn.Dense(3)(x))))

    layer = ff.adapt(Net()).anatomy(jnp.zeros((2, 4))).output_layer
    assert layer == (("params", "m", "bias"), ("params", "m", "kernel"))


def test_unbalanced_groups_are_evened_out_and_balanced_clients_little_changed():
    algorithm, digits = ff.fedfusion_plus(ff.models.MLP(10), SGD, batch_size=10), ff.load("digits")
    data = ff.federate(digits, "groups:4,2,2,1,1", examples_per_client=60)
    _, info = play(algorithm, data, rounds=2)
    assert_close(info.allocations, data.label_counts / 60, 0.15)
    assert_close(np.bincount([0] * 4 + [1, 1, 2, 2, 3, 4], info.weights), np.full(5, 0.2), 0.04)
    _, info = play(algorithm, ff.federate(digits, "iid", 10, 60), rounds=2)
    assert np.abs(info.weights - 0.1).sum() / 2 < 0.1  # the weight that moved; above, it is 0.2


def test_smoothing_averages_the_models_without_slowing_the_clients():
    algorithm = ff.fedavg(SLOPE, optax.sgd(1.0), local_epochs=1, smoothing=0.5, server_round=2)
    state, _ = play(algorithm, constants([-1], [1]), rounds=3)
    assert state.server["server"]["smoothing"]["iterate"]["w"][0] == 3
    assert state.variables["params"]["w"][0] == (1 + 2) / 4 + 3 / 2


def test_the_control_is_its_parts_with_fedavgs_weights():
    data, model = ff.federate(ff.load("digits"), "shards:2", 4, 20), ff.models.MLP(10, widths=(8,))
    control = ff.fedfusion_plus(model, SGD, aggregator=ff.aggregators.mean())
    parts = {"server": ff.servers.muon(), "client": ff.clients.short_steps(), "smoothing": 0.9}
    spelt_out = ff.fedavg(model, SGD, norm_stats="shared", target="population", **parts)

    def program(algorithm):
        state = jax.eval_shape(lambda: ff.init(KEY, algorithm, data))
        return jax.jit(ff.make_round(algorithm)).lower(state, data).as_text()

    assert program(control) == program(spelt_out)
