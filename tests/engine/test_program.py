"""The layouts that accelerators get, chosen for pretend devices and run on real ones."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from fedfusion_jax import InputError, InputWarning, Placement
from fedfusion_jax.engine import layout, memory, program
from fedfusion_jax.engine.jobs import load_points, plan_jobs
from fedfusion_jax.settings.grid import expand
from tests.support import assert_close


@pytest.fixture(scope="module")
def job():
    settings = {"algorithm": "fedavg", "seeds": [0, 1, 2], "lr": [0.01, 0.02], "eval_every": 2}
    (only,) = plan_jobs(load_points(expand({**settings, "examples_per_client": 8})))
    return only


def gpus(count, megabytes):
    stats = {"bytes_limit": megabytes * 10**6}
    return [SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: stats)] * count


def test_chunks_follow_the_devices_memory(job):
    lanes, clients = layout.lay_out(job, gpus(2, 1000), None)
    assert (lanes.count, clients.count, clients.chunk) == (2, 1, 10) and lanes.chunk >= 3
    lanes, clients = layout.lay_out(job, gpus(1, 7), None)
    assert lanes.chunk == 1 and 1 < clients.chunk < 10
    with pytest.raises(InputError, match="lower --chunk"):
        layout.lay_out(job, gpus(1, 7), 10)


def test_fusion_replays_a_cohort_whose_models_do_not_fit():
    settings = {"algorithm": "fedfusion", "clients": 100, "examples_per_client": 8}
    (job,) = plan_jobs(load_points(expand(settings)))
    assert not layout.lay_out(job, gpus(1, 1000), None)[1].replay
    with pytest.warns(InputWarning, match="train twice"):
        assert layout.lay_out(job, gpus(1, 10), None)[1].replay  # the models alone take 20 MB


def test_the_estimate_counts_the_spare_places_of_the_last_chunk():
    needs = memory.Needs(data=0, state=0, reply=100, gathered=1, client=0, clients=10)
    assert [needs.cohort(1, chunk) for chunk in (1, 4, 9, 50)] == [1010, 1212, 1010, 1010]
    assert needs.cohort(2, 3) == 6 * 100 + 12  # 5 clients on a device, in two chunks


@pytest.mark.parametrize(("partition", "copies"), [("iid", 1), ("rotate:2", 4), ("noise:0.1", 3.4)])
def test_the_estimate_counts_a_copy_of_changed_features_for_each_seed(partition, copies):
    (point,) = load_points(
        expand({"partition": partition, "seeds": [0, 1, 2], "algorithm": "fedavg"})
    )
    features = point.federations[0].train.x.nbytes + point.federations[0].test.x.nbytes
    counted = memory.data_bytes(list(point.federations.values())) / features
    assert copies < counted < 1.1 * copies  # noise spares the test fifth; indices add a little


def test_copies_that_cannot_fit_are_refused_before_they_are_made(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda devices: 10**7)
    with pytest.raises(InputError, match=r"a copy of the features for each seed.*fewer --seeds"):
        load_points(expand({"partition": "noise:0.1", "seeds": list(range(1000))}))


def test_a_batch_is_no_larger_than_the_largest_client(job):
    assert (job.config.batch_size, job.batch_size) == (50, 8)


def test_vmapped_seeds_and_rates_equal_looped_ones(job, monkeypatch):
    def two_rounds():
        compiled = program.Program(job, devices)
        return compiled.compile()(compiled.place(compiled.first_states()), 0, 2)

    devices = jax.devices()[:2]
    looped = two_rounds()
    monkeypatch.setattr(program, "lay_out", lambda *_: (Placement(devices, 2), Placement(chunk=4)))
    assert_close(two_rounds(), looped, 1e-4, equal_nan=True)  # round 1 has no test
    assert np.isfinite(looped[1].test_loss[:, 1]).all()
    assert len(set(looped[1].test_loss[:, 1].tolist())) == 6


def test_the_precision_reaches_every_product():
    settings = {"algorithm": "fedavg", "model": "linear", "precision": "highest"}
    (job,) = plan_jobs(load_points(expand(settings)))
    lines = program.Program(job, jax.devices()[:1]).lowered.as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
