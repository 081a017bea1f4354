"""Folds test every row once, within its site and with its group, and fit nothing on it."""

import numpy as np
import pandas as pd
import pytest

from fedfusion_jax.errors import InputError

ROWS = pd.DataFrame(
    {
        "a": np.random.default_rng(0).normal(size=120)[np.r_[:119, 0]],  # the last is a copy
        "patient_id": [f"P{row // 2}" for row in range(120)],
        "client": ["north"] * 30 + ["south"] * 90,
        "label": range(120),  # so that each row can be followed
    }
)


@pytest.mark.filterwarnings("ignore:1 of .* exact copies")  # privacy keeps only the groups together
@pytest.mark.parametrize("private", [False, True])
def test_each_row_is_tested_once_and_with_its_group(read, private):
    text = ROWS.to_csv(index=False)
    folds = [read(text, task="regression", folds=3, fold=k, private=private) for k in (1, 2, 3)]
    assert sorted(np.concatenate([data.y_test for data in folds])) == list(range(120))
    for data in folds:
        train, test = data.y.astype(int), data.y_test.astype(int)
        assert len(train) + len(test) == 120 and not {*train // 2} & {*test // 2}
        assert (data.group_test[::2] == data.group_test[1::2]).all()
        if not private:
            assert (0 in test) == (119 in test) and (test < 30).sum() == 10
            own = ROWS.a[train]
            np.testing.assert_allclose(
                data.x_test[:, 0], (ROWS.a[test] - own.mean()) / own.std(ddof=0), atol=1e-5
            )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1, "fold": 1}, "from 2 to 20"),
        ({"folds": 3}, "fold must be from 1 to 3"),
        ({"folds": 3, "fold": 1, "test_fraction": 0.5}, "Leave out test_fraction"),
        ({"folds": 3, "fold": 1, "time_column": "a"}, "train on the future"),
    ],
)
def test_folds_that_cannot_be_are_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read(ROWS.assign(b=ROWS.a**2).to_csv(index=False), task="regression", **options)
