"""Runs that differ in float options, or in the partition, share a compiled program."""

from pathlib import Path

import jax
import numpy as np
import optax

import fedfusion_jax as ff
from fedfusion_jax.engine import runner
from fedfusion_jax.engine.jobs import load_points, plan_jobs
from fedfusion_jax.results.reader import read_run
from fedfusion_jax.settings.grid import expand
from tests.engine.launching import run


def test_each_lane_has_its_own_options_and_rate(tmp_path):
    specs = {"apfl:alpha=1": (1.0, 0.01), "apfl:alpha=0.2,lr=0.3,label=fast": (0.2, 0.3)}
    assert run(tmp_path, f"--model linear --eval-from 3 --algorithm {' '.join(specs)}") == 0
    assert len(list(tmp_path.glob("checkpoints/*/*.safetensors"))) == 1
    data = ff.federate(ff.load("digits"), "mixture:0.5", 5, 12)
    for spec, (alpha, lr) in specs.items():
        algorithm = ff.apfl(ff.models.Linear(10), optax.sgd(lr, 0.9), alpha=alpha, batch_size=6)
        _, history = ff.simulate(algorithm, ff.init(jax.random.key(0), algorithm, data), data, 4)
        rounds, losses = read_run(tmp_path).record(spec).evaluations("test_loss")
        assert rounds.tolist() == [3, 4]
        np.testing.assert_allclose(losses, history.test_loss[2:], rtol=1e-4)
    assert ff.load_model(tmp_path, "fast", client="0").variables


def test_an_option_that_cannot_be_traced_splits_the_job():
    specs = [f"fedprox:compress=topk,keep={k},mu={mu}" for k in (0.1, 0.5) for mu in (0.1, 1)]
    jobs = plan_jobs(load_points(expand({"algorithm": specs, "model": "linear"})))
    assert [[lane.spec for lane in job.lanes] for job in jobs] == [specs[:2], specs[2:]]
    assert [job.varied for job in jobs] == [("mu",)] * 2


def test_partitions_of_one_shape_share_a_program():
    settings = {"algorithm": "fedavg", "model": "linear", "partition": ["iid", "shards:2"]}
    points = load_points(expand(settings | {"examples_per_client": 8, "clients": [5, 10]}))
    pairs = runner.prepare(points, jax.devices()[:1], runner.Execution(Path()))
    assert len(pairs) == 4 and len({program for _, program in pairs}) == 2
