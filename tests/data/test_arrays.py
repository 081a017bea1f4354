import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.errors import InputError


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([1, 2, 3], ("1", "2", "3")),
        (["dog", "cat", "dog"], ("cat", "dog")),
        ([10.0, -2.0, 2.0], ("-2", "2", "10")),
        (["site10", "site2", "Site3"], ("site2", "Site3", "site10")),
        ([2**62 + 1, 2**62, 0], ("0", str(2**62), str(2**62 + 1))),
    ],
)
def test_labels_and_clients_keep_their_names(labels, names):
    data = from_arrays(np.zeros(3), labels, np.zeros(3), labels, client=labels)
    assert data.class_names == data.client_names == names
    assert [names[label] for label in data.y] == [str(v).removesuffix(".0") for v in labels]
    assert data.y.dtype == data.client.dtype == np.int32


@pytest.mark.parametrize(
    ("shape", "given", "stored_shape", "stored"),
    [
        ((), np.float64, (1,), np.float32),
        ((5,), np.int64, (5,), np.int32),
        ((5,), bool, (5,), np.float32),
        ((4, 4), np.uint8, (4, 4, 1), np.uint8),
        ((2, 3, 4, 5), np.float16, (2, 3, 4, 5), np.float32),
    ],
)
def test_features_of_any_rank_get_a_standard_type(shape, given, stored_shape, stored):
    raw = np.ones((10, *shape), given)
    data = from_arrays(raw, [0, 1] * 5)
    assert (data.x.shape, data.x.dtype) == ((8, *stored_shape), stored)
    np.testing.assert_array_equal(data.encode(raw[:2]), data.x_test, strict=True)


def test_the_held_out_set_follows_classes_and_clients():
    y, client = np.repeat([0, 1, 2], [150, 50, 1]), np.arange(201) % 5
    data = from_arrays(np.arange(201), y, client=client)
    assert np.bincount(data.y_test).tolist() == [30, 10]
    assert np.bincount(data.client_test).tolist() == [8] * 5
    assert sorted([*data.x[:, 0], *data.x_test[:, 0]]) == list(range(201))
    np.testing.assert_array_equal(y[data.x_test[:, 0]], data.y_test)
    np.testing.assert_array_equal(client[data.x[:, 0]], data.client)
    assert "only once" in data.notes[0] and "40 of 201" in data.notes[1]


def test_validation_comes_from_the_training_set():
    data = from_arrays(np.arange(100), [0, 1] * 50, client=np.arange(100) % 3)
    split = data.validation_split(0.25, seed=1)
    assert sorted([*split.x[:, 0], *split.x_test[:, 0]]) == sorted(data.x[:, 0])
    assert np.bincount(split.y_test).tolist() == [10, 10]
    np.testing.assert_array_equal(split.client_test, split.x_test[:, 0] % 3)
    assert split.fingerprint() == data.validation_split(20, seed=1).fingerprint()
    assert split.fingerprint() != data.validation_split(20, seed=2).fingerprint()
    for bad in (0, 79, 2.5, float("nan")):
        with pytest.raises(InputError, match="from 1 to 78"):
            data.validation_split(bad)


@pytest.mark.parametrize("field", ["x", "y", "x_test", "y_test", "client", "client_test"])
def test_one_changed_value_changes_the_fingerprint(field):
    data = from_arrays(np.arange(100), [0, 1] * 50, client=[0, 0, 1, 1] * 25)
    array = getattr(data, field).copy()
    assert dataclasses.replace(data, **{field: array}).fingerprint() == data.fingerprint()
    array[-1] ^= 1
    assert dataclasses.replace(data, **{field: array}).fingerprint() != data.fingerprint()


def test_sentences_become_ids_of_a_vocabulary_of_the_training_set():
    data = from_arrays(["Good, good film", "It isn’t", ""], [1, 0, 0], ["GOOD grief"], [1])
    assert data.encoder.vocabulary == ("<padding>", "<unknown>", "good", ",", "film", "isn't", "it")
    assert data.x.tolist() == [[2, 3, 2, 4], [6, 5, 0, 0], [1, 0, 0, 0]]
    assert data.x_test.tolist() == [[2, 1, 0, 0]]
    assert data.encode(["film " * 9]).tolist() == [[4, 4, 4, 4]]
    assert data.vocabulary_size == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[0, 1], [2, np.nan], [0, 0], [0, 0]]}, r"x\[1, 1\] is nan"),
        ({"x": [0, 1e300, 0, 0]}, "finite float32"),
        ({"x": [0, 2**40, 0, 0]}, "beyond 32 bits"),
        ({"x": [[0], [1, 2], [0], [0]]}, "same shape"),
        ({"x": ["a", None, "b", "c"]}, r"x\[1\] is not text"),
        ({"x": np.ones(4, complex)}, "real numbers"),
        ({"x": []}, "no examples"),
        ({"y": [0, 1, 0]}, "x has 4 examples but y has 3"),
        ({"y": [0, 1, np.nan, 1]}, r"y\[2\] is missing"),
        ({"y": ["a", "b", np.nan, "b"]}, r"y\[2\] is missing"),
        ({"y": [0, 1, 0.5, 1]}, "integers or strings"),
        ({"y": np.eye(4)}, "one-hot"),
        ({"y": [7] * 4}, "at least 2 classes"),
        ({"y": [0, 1, 2, 3]}, "label of its own"),
        ({"client": ["a", "", "a", "b"]}, r"client\[1\] is missing"),
        ({"x_test": np.zeros(2)}, "both, or neither"),
        ({"x_test": np.zeros((2, 3)), "y_test": [0, 1]}, "same type, scale and shape"),
        ({"x_test": np.zeros(2, np.uint8), "y_test": [0, 1]}, "same type, scale and shape"),
    ],
)
def test_bad_arrays_are_explained(change, message):
    with pytest.raises(InputError, match=message):
        from_arrays(**{"x": np.zeros(4), "y": [0, 1, 0, 1], **change})


def test_digits_are_those_of_scikit_learn():
    from sklearn.datasets import load_digits

    data, theirs = load("digits"), load_digits()
    x, y = np.concatenate([data.x, data.x_test]), np.concatenate([data.y, data.y_test])
    assert (x.shape, x.dtype) == ((1797, 8, 8, 1), np.float32)
    ours = np.column_stack([x.reshape(-1, 64) * 16, y])
    assert sorted(ours.tolist()) == sorted(np.column_stack([theirs.data, theirs.target]).tolist())


def test_loading_digits_imports_nothing_heavy():
    code = "import sys, fedfusion_jax.data as d; d.load('digits'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "tensorflow_datasets", "sklearn", "PIL", "matplotlib"} & set(modules)
