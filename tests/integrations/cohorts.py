"""Small client models. All have the same normalisation widths, so the VAE compiles once."""

import argparse

import numpy as np

from fedfusion_jax.cli import fuse as command
from fedfusion_jax.fusion import FusionSettings

WIDTH = 16
SETTINGS = FusionSettings(components=2)
# Four clients against one: π is the softmax of (0.8, 0.2), shared equally within each group.
RARE = 1 / (1 + np.exp(0.6))
EXPECTED = np.array([(1 - RARE) / 4] * 4 + [RARE])


def state_dict(client, group):
    """A PyTorch-style model: dense, BatchNorm, dense."""
    centres = np.random.default_rng(group).normal(size=(4, WIDTH))
    rng = np.random.default_rng(100 + client)
    mean, spread, shift, scale = centres + 0.01 * rng.normal(size=centres.shape)
    tensors = {
        "0.weight": rng.normal(size=(WIDTH, 64)),
        "0.bias": rng.normal(size=WIDTH),
        "1.weight": scale,
        "1.bias": shift,
        "1.running_mean": mean,
        "1.running_var": np.exp(spread),
        "3.weight": rng.normal(size=(10, WIDTH)),
        "3.bias": rng.normal(size=10),
    }
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    return {**tensors, "1.num_batches_tracked": np.array(10 + 10 * group, np.int64)}


def cohort():
    return [state_dict(client, group) for client, group in enumerate([0, 0, 0, 0, 1])]


def weighted_mean(models, weights, name):
    stacked = np.stack([np.asarray(model[name], float) for model in models])
    return np.average(stacked, axis=0, weights=weights)


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args([*map(str, arguments), "--components", "2"]))
