"""`predict` holds its outputs once, and formats them in chunks."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.engine import predicting

CLASS_COUNT, ROW_COUNT = 100, 1000


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("many-classes")
    x = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))
    np.savez(directory / "data.npz", x=x, y=np.arange(ROW_COUNT) % CLASS_COUNT)
    flags = "--model linear --algorithm fedavg --clients 2 --rounds 1 --devices 1"
    assert main(f"run --dataset {directory}/data.npz {flags} --out {directory}/run".split()) == 0
    return directory


def test_chunks_give_every_row_in_less_memory_than_the_file(directory, monkeypatch):
    monkeypatch.setattr(predicting, "_CELLS_PER_CHUNK", 30 * CLASS_COUNT)
    predictions = predicting.predict(directory / "run", directory / "data.npz", None, None, None)
    tracemalloc.start()
    try:
        predictions.write(path := directory / "out.csv")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size
    data, table = np.load(directory / "data.npz"), pd.read_csv(path)
    layer = ff.load_model(directory / "run").variables["params"]["output"]
    expected = special.softmax(data["x"] @ layer["kernel"] + layer["bias"], 1)
    assert table.row.tolist() == list(range(1, ROW_COUNT + 1))
    np.testing.assert_allclose(table.filter(like="p_"), expected, rtol=1e-4)
    auc = roc_auc_score(data["y"], expected, multi_class="ovr")
    assert predictions.scores["auc"] == pytest.approx(auc, abs=1e-4)


def test_outputs_over_the_limit_are_rejected(directory, monkeypatch):
    monkeypatch.setenv("FEDFUSION_MAX_DATA_GB", "0.0003")
    model, path = ff.load_model(directory / "run"), directory / "data.npz"
    with pytest.raises(ff.InputError, match="predictions for 1000 examples"):
        predicting.predict(directory / "run", path, None, None, None)
    with pytest.raises(ff.InputError, match="outputs for 1000 examples"):
        model.logits(path)
    assert model.predict(path).shape == (ROW_COUNT,)
