"""Run folders that releases wrote: `stateful` is of commit 212d43e, and the others of ab6e3fd.

NAME.csv is what the release gave when it resumed NAME to round 4.
Never regenerate them: users have such folders.
"""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.runs.results import read_run
from tests.engine.launching import rows

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["plus_and_fedbn", "parts", "stateful"])
def test_a_released_folder_reports_predicts_and_resumes(name, tmp_path, monkeypatch):
    old = Path(shutil.copytree(HERE / name, tmp_path / r"old[1]\a"))
    before, digits = rows(old / "metrics.csv"), ff.load("digits")
    records, config = read_run(old).records, read_run(old).config
    dealt = (config[name] for name in ("partition", "clients", "examples_per_client"))
    data = ff.federate(digits, *dealt)
    labels, class_counts = np.asarray(data.test.y), np.asarray(data.class_counts())
    for record in (record for record in records if record.scoring.models != "own"):
        predicted = ff.load_model(old, record.algorithm).predict(digits.x_test)
        accuracy = np.mean(predicted == labels.astype(str))
        assert accuracy == pytest.approx(record.history["test_accuracy"][-1], abs=0.003)
    assert main(["report", str(old)]) == 0

    monkeypatch.setitem(ff.fedfusion_plus.__kwdefaults__, "server_lr", 0.1)  # a later default
    monkeypatch.setattr(ff.servers.momentum, "__defaults__", (0.1, 0.1))
    assert main(["run", "--resume", "--rounds", "4", "--devices", "1", "--out", str(old)]) == 0
    after, expected = rows(old / "metrics.csv"), rows(HERE / f"{name}.csv")
    assert [{k: row[k] for k in before[0]} for row in after if int(row["round"]) < 3] == before
    assert len(list(old.glob("checkpoints/*/"))) == len(records)
    # These two go on under today's method, which must learn no slower.
    changed = np.array(
        [row["algorithm"].startswith(("fedfusion-auto", "fedfusion-plus")) for row in after]
    )
    for column in ("round", "test_loss", "train_loss"):
        found, wanted = (np.array([float(row[column]) for row in t]) for t in (after, expected))
        if column == "test_loss" and changed.any():  # without the shift to the clients' shares
            index = np.flatnonzero(changed)[-1]
            logits = ff.load_model(old, after[index]["algorithm"]).logits(digits.x_test)
            logits = logits - np.log(np.maximum(class_counts / class_counts.sum(), 1e-7))[None]
            found[index] = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        assert (found[changed][-1:] <= 1.01 * wanted[changed][-1:]).all()
        found, wanted = found[~changed], wanted[~changed]
        np.testing.assert_allclose(found, wanted, rtol=2e-4)
