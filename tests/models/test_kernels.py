import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from fedfusion_jax.models.kernels import mappable, mapped, tuned
from fedfusion_jax.models.kernels.patches import patch_conv
from fedfusion_jax.models.kernels.spectral import spectral_conv
from tests.support import assert_close

NHWC = ("NHWC", "HWIO", "NHWC")


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("f")


def with_gradients(function, *arguments):
    def run(*arguments):
        y, pull_back = jax.vjp(function, *arguments)
        return y, pull_back(jnp.asarray(normal(*y.shape)))

    return jax.jit(run)(*arguments)


@pytest.mark.parametrize(
    ("x", "kernel", "strides", "padding", "options"),
    [
        ((2, 7, 6, 5), (3, 3, 5, 4), (1, 1), "SAME", {}),
        ((2, 2, 1, 5), (3, 3, 5, 4), (1, 1), "SAME", {}),
        ((2, 7, 6, 5), (4, 2, 5, 4), (1, 1), "VALID", {}),
        ((2, 7, 6, 5), (2, 3, 5, 4), (1, 1), ((3, 0), (1, 4)), {}),
        ((2, 7, 6, 5), (3, 3, 5, 4), (1, 1), ((-1, 0), (1, 1)), {}),
        ((2, 7, 6, 5), (3, 3, 5, 4), (2, 3), "SAME", {}),
        ((2, 7, 6, 5), (1, 1, 5, 4), (2, 2), "VALID", {}),
        ((2, 7, 6, 3), (5, 5, 3, 4), (1, 1), "SAME", {}),
        ((2, 7, 6, 5), (3, 2, 5, 4), (1, 2), "SAME", {"rhs_dilation": (2, 3)}),
        ((2, 7, 6, 3), (3, 3, 1, 6), (2, 2), "SAME", {"feature_group_count": 3}),
        ((2, 7, 6, 10), (3, 3, 5, 4), (1, 1), "SAME", {"feature_group_count": 2}),
        ((2, 5, 7, 6), (4, 5, 3, 2), (1, 1), "SAME", {"dimension_numbers": None}),
        ((2, 9, 5), (3, 5, 4), (2,), "SAME", {"dimension_numbers": ("NWC", "WIO", "NWC")}),
    ],
)
def test_tuned_convolutions_and_gradients_equal_the_stock_ones(
    x, kernel, strides, padding, options
):
    def stock(x, kernel):
        settings = {"dimension_numbers": NHWC} | options
        return lax.conv_general_dilated(x, kernel, strides, padding, **settings)

    arguments = normal(*x), normal(*kernel)
    assert jax.make_jaxpr(tuned(stock))(*arguments).eqns[0].primitive.name != "conv_general_dilated"
    assert_close(with_gradients(tuned(stock), *arguments), with_gradients(stock, *arguments), 1e-4)


@pytest.mark.parametrize(
    ("kernel", "strides", "groups", "loops"),
    [
        ((3, 3, 6, 4), (2, 1), 1, True),
        ((1, 1, 6, 4), (2, 2), 1, False),
        ((3, 2, 3, 4), (1, 1), 1, False),
        ((3, 3, 1, 6), (1, 1), 3, False),
    ],
)
def test_a_gpus_convolution_is_never_grouped_by_vmap(kernel, strides, groups, loops):
    def stock(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, NHWC, groups)

    def over_clients(function):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda *a: jnp.sin(function(*a)).sum(), (0, 1))))

    arguments = normal(3, 2, 7, 6, groups * kernel[2]), normal(3, *kernel)
    text = over_clients(mappable(stock)).lower(*arguments).as_text()
    assert re.findall(r"feature_group_count = (\d+)", text) == ["1"] * 3 * loops
    assert_close(*(over_clients(f)(*arguments) for f in (mappable(stock), stock)), 1e-4)


@pytest.mark.parametrize("loop_seconds", [0, 2])
def test_a_layer_of_middling_size_takes_the_way_that_was_timed_faster(loop_seconds, monkeypatch):
    def stock(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, NHWC)

    def seconds(function, *operands, real=mapped._seconds):
        assert real(function, *operands) > 0
        return loop_seconds if function.__name__ == "looped" else 1

    monkeypatch.setattr(mapped, "_may_time", lambda: True)
    monkeypatch.setattr(mapped, "_seconds", seconds)
    arguments = normal(3, 2, 5, 5, 6), normal(3, 3, 3, 6, 4)
    lowered = jax.jit(jax.vmap(mappable(stock))).lower(*arguments)
    assert ("stablehlo.convolution" in lowered.as_text()) == (loop_seconds < 1)
    assert_close(lowered.compile()(*arguments), jax.vmap(stock)(*arguments), 1e-4)


def test_the_tuned_convolution_can_be_vmapped_and_is_found_inside_jit():
    stock = jax.jit(lambda x, k: lax.conv_general_dilated(x, k, (1, 1), "SAME", None, None, NHWC))
    arguments = normal(3, 2, 5, 5, 6), normal(3, 3, 3, 6, 4)
    assert "optimization_barrier" in str(jax.make_jaxpr(jax.vmap(tuned(stock)))(*arguments))
    results = [with_gradients(jax.vmap(f), *arguments) for f in (tuned(stock), stock)]
    assert_close(*results, 1e-4)


@pytest.mark.parametrize(
    ("padding", "channels"), [("SAME", 192), ("VALID", 32), (((3, 0), (1, 4)), 32)]
)
def test_winograd_convolution_equals_the_stock_one_also_under_vmap(padding, channels):
    def stock(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=NHWC)

    arguments = normal(2, 4, 13, 10, channels) / 20, normal(2, 3, 3, channels, channels + 1) / 20
    assert "winograd" in str(jax.make_jaxpr(jax.vmap(tuned(stock)))(*arguments))
    assert_close(*(with_gradients(jax.vmap(f), *arguments) for f in (tuned(stock), stock)), 1e-4)


def test_a_transposed_convolution_stays_stock():
    def stock(x, kernel):
        return lax.conv_transpose(x, kernel, (2, 2), "SAME")

    arguments = normal(2, 3, 3, 5), normal(3, 3, 5, 4)
    assert_close(with_gradients(tuned(stock), *arguments), with_gradients(stock, *arguments))


@pytest.mark.parametrize(
    ("height", "width", "size", "padding"),
    [(8, 8, 5, 2), (7, 10, 5, 0), (5, 6, 3, 1), (5, 5, 5, 0), (2, 2, 5, 2)],
)
def test_spectral_convolution_equals_the_stock_one(height, width, size, padding):
    def stock(x, kernel):
        layout, edges = ("HWCN", "HWIO", "HWCN"), [(padding, padding)] * 2
        return lax.conv_general_dilated(x, kernel, (1, 1), edges, dimension_numbers=layout)

    arguments = normal(height, width, 3, 2), normal(size, size, 3, 4)
    ours = with_gradients(functools.partial(spectral_conv, padding=padding), *arguments)
    assert_close(ours, with_gradients(stock, *arguments), 1e-4)


@pytest.mark.parametrize("padding", [0, 2])
def test_patch_convolution_equals_the_stock_one(padding):
    def stock(x, kernel):
        layout, edges = ("HWCN", "HWIO", "HCWN"), [(padding, padding)] * 2
        return lax.conv_general_dilated(x, kernel, (1, 1), edges, dimension_numbers=layout)

    arguments = normal(7, 9, 1, 2), normal(5, 5, 1, 4)
    ours = with_gradients(functools.partial(patch_conv, padding=padding), *arguments)
    assert_close(ours, with_gradients(stock, *arguments), 1e-4)


def small_network(activation, layout, x, first, second):
    y = lax.conv_general_dilated(x, first, (1, 1), "SAME", dimension_numbers=layout)
    y += jnp.expand_dims(first[0, 0, 0], [i for i, axis in enumerate(layout[2]) if axis != "C"])
    y = activation(y - y.mean((0, 2), keepdims=True) / 2)
    window = [2 if axis in "HW" else 1 for axis in layout[2]]
    y = lax.reduce_window(y, -jnp.inf, lax.max, window, window, "VALID")
    y = lax.conv_general_dilated(y, second, (1, 1), "VALID", dimension_numbers=layout)
    return activation(y).sum(1)


@jax.custom_jvp
def relu(x):
    """A user's own, with a surrogate derivative."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, _, x: tangent * nn.sigmoid(x))


@pytest.mark.parametrize(
    ("activation", "layout", "x"),
    [
        (nn.relu, NHWC, (8, 8, 6, 1)),
        (nn.leaky_relu, ("NCHW", "HWIO", "NCHW"), (9, 3, 8, 7)),
        (relu, NHWC, (8, 8, 8, 3)),
    ],
)
def test_a_network_with_the_batch_last_equals_the_stock_one(activation, layout, x):
    stock = functools.partial(small_network, activation, layout)
    arguments = normal(*x), normal(5, 5, x[layout[0].index("C")], 8) / 9, normal(3, 3, 8, 2) / 9
    back_in_front = "conv_general_dilated" in str(jax.make_jaxpr(tuned(stock))(*arguments))
    assert back_in_front == (activation is relu)
    assert_close(with_gradients(tuned(stock), *arguments), with_gradients(stock, *arguments), 1e-4)


def test_nothing_between_two_convolutions_puts_the_batch_back():
    network = tuned(functools.partial(small_network, nn.relu, NHWC))
    arguments = normal(11, 8, 8, 3), normal(5, 5, 3, 7), normal(3, 3, 7, 2)
    text = jax.jit(network).lower(*arguments).compile().as_text()
    assert ",7,11]" in text
    assert not re.search(r"\[11,\d,\d,7\]", text)


def test_nor_are_gradients_added_with_the_batch_first():
    def loss(*arguments):
        return tuned(functools.partial(small_network, nn.relu, NHWC))(*arguments).sum()

    arguments = normal(11, 8, 8, 3), normal(5, 5, 3, 7), normal(3, 3, 7, 2)
    sums = re.findall(r"\[([\d,]+)\] = add_any", str(jax.make_jaxpr(jax.grad(loss, 1))(*arguments)))
    assert "8,8,7,11" in sums and "11,8,8,7" not in sums


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((2, 2), (2, 2), "VALID"), ((3, 2), (3, 2), "SAME"), ((3, 3), (2, 2), "SAME")],
)
def test_pooling_equals_the_stock_one_even_on_ties(window, strides, padding):
    stock = functools.partial(nn.max_pool, window_shape=window, strides=strides, padding=padding)
    x = normal(2, 7, 6, 3).round()
    assert "reduce_window" not in str(jax.make_jaxpr(tuned(stock))(x))
    assert_close(with_gradients(tuned(stock), x), with_gradients(stock, x))
