"""Quantised checkpoints give the right model, or a refusal that names the tensor."""

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations import fuse
from fedfusion_jax.integrations.averaging import average
from fedfusion_jax.integrations.in_memory import _client
from tests.integrations.cohorts import SETTINGS, cohort, run_command, weighted_mean

FORMS = {  # the codes' name, type and shape, and their scale's name
    "int8": ("fc.weight", np.int8, (4, 4), "fc.weight_scale"),
    "bytes of two codes": ("fc.weight", np.uint8, (8,), "fc.s"),
    "words of eight codes": ("fc.w", np.int32, (2, 4), "fc.s"),
    "flat words": ("fc.qweight", np.int64, (8,), "fc.scales"),
    "codes in floats": ("fc.weight", jnp.bfloat16, (8, 1), "fc.weight.absmax"),
    "float8": ("fc.weight", jnp.float8_e4m3fn, (4, 4), "fc.s"),
    "wide float8": ("fc.weight", jnp.float8_e5m2, (4, 4), "fc.s"),
    "int4": ("fc.weight", jnp.int4, (4, 4), "fc.s"),
}


def quantised(form, seeds):
    name, dtype, shape, scale = FORMS[form]
    codes = [np.random.default_rng(seed).integers(0, 8, shape).astype(dtype) for seed in seeds]
    scales = [{scale: np.float32([1 + seed])} for seed in seeds]
    return name, [m | s | {name: c} for m, s, c in zip(cohort(), scales, codes, strict=True)]


@pytest.mark.parametrize("form", FORMS)
def test_codes_that_differ_are_refused_and_a_shared_base_passes_through(form):
    name, models = quantised(form, [0, 0, 1, 0, 0])
    with pytest.raises(InputError, match=rf"models\[2\]: tensor '{name}' is quantised"):
        fuse(models, settings=SETTINGS)
    fused, diagnostics = fuse(models, [1, 1, 0, 1, 1], settings=SETTINGS)
    np.testing.assert_array_equal(fused[name], models[0][name], strict=True)
    expected = weighted_mean(models, diagnostics.weights, "0.weight")
    np.testing.assert_allclose(fused["0.weight"], expected, atol=1e-6)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize("form", ["int8", "words of eight codes", "float8"])
def test_the_command_refuses_them_too(form, suffix, tmp_path):
    name, models = quantised(form, range(5))
    paths = [tmp_path / f"{at}{suffix}" for at in range(5)]
    for path, model in zip(paths, models, strict=True):
        np.savez(path, **model) if suffix == ".npz" else save_file(model, path)
    with pytest.raises(InputError, match=f"tensor '{name}' is quantised"):
        run_command(*paths, "--out", tmp_path / "out.npz")
    assert not (tmp_path / "out.npz").exists()


def test_flower_refuses_them_too():
    pytest.importorskip("flwr")
    from fedfusion_jax.integrations import flower
    from tests.integrations.test_flower import reply

    name, models = quantised("int8", range(5))
    with pytest.raises(InputError, match=f"tensor '{name}' is quantised"):
        flower.FedFusion().aggregate_train(1, [reply(*each) for each in enumerate(models)])


def test_the_mean_itself_refuses_them_whoever_chose_the_weights():
    clients = [_client("model", model) for model in quantised("int8", range(5))[1]]
    with pytest.raises(InputError, match="is quantised"):
        average(clients, np.ones(5))


def test_counts_are_still_averaged():
    models = [m | {"seen": np.int32([0, 100 * (at == 4)])} for at, m in enumerate(cohort())]
    fused, diagnostics = fuse(models, settings=SETTINGS)
    assert fused["seen"].tolist() == [0, round(100 * diagnostics.weights[4])]
