"""What a run folder shows of the target, and of a client in other units."""

import json

import numpy as np
import pandas as pd

import fedfusion_jax as ff
from fedfusion_jax.cli import main

SITES = {"a": (1, 0.1), "b": (1, 0.9), "c": (1, 0.5), "grams": (1e4, 0.5)}  # units, positives


def test_a_site_in_other_units_is_named_and_left_out_and_each_has_its_own_shares(tmp_path):
    rng, run = np.random.default_rng(0), tmp_path / "run"
    units, shares = np.repeat(list(SITES.values()), 60, axis=0).T
    y = (np.arange(240) % 10 < 10 * shares).astype(int)
    x = (units[:, None] * (rng.normal(size=(240, 2)) + 2 * y[:, None] - 1)).astype("f")
    client = np.repeat(list(SITES), 60)
    split = {"x": x, "y": y, "client": client}
    split = {k: v[np.arange(240) % 60 < 40] for k, v in split.items()} | {
        f"{k}_test": v[np.arange(240) % 60 >= 40] for k, v in split.items()
    }
    np.savez(tmp_path / "sites.npz", **split)
    flags = "--model linear --algorithm fedavg fedfusion-auto --rounds 6 --lr 0.2 --devices 1"
    assert (
        main(["run", "--dataset", f"{tmp_path}/sites.npz", *flags.split(), "--out", str(run)]) == 0
    )

    warned = [t for t in json.loads((run / "summary.json").read_text())["warnings"] if "long" in t]
    assert [text.split(" sent")[0] for text in warned] == [
        f"Under {name}, seed 0, client grams" for name in ("fedavg", "fedfusion-auto")
    ]
    notes = json.loads((run / "summary.json").read_text())["notes"]
    disclosures = [note for note in notes if "the server learns" in note]
    assert ["class counts of all clients" in note for note in disclosures] == [False, True]
    weights = pd.read_csv(run / "weights.csv").query("algorithm == 'fedfusion-auto'")
    assert weights.query("client == 'grams'").weight.max() < 1e-4

    def odds(client):
        logits = ff.load_model(run, "fedfusion-auto", client=client).logits(np.zeros((1, 2), "f"))
        return float(np.exp(logits[0, 1] - logits[0, 0]))

    np.testing.assert_allclose(odds("a") / odds(None), (4 + 1) / (36 + 1), rtol=1e-4)
    scores = pd.read_csv(run / "clients.csv").query("algorithm == 'fedfusion-auto'")
    assert scores.test_adjusted_accuracy.iloc[:3].min() >= 0.8
    own = ff.load_model(run, "fedfusion-auto", client="a").predict(split["x_test"][:20])
    assert np.isclose(
        np.mean(own == split["y_test"][:20].astype(str)), scores.test_adjusted_accuracy.iloc[0]
    )
