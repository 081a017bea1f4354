"""What people get wrong in their data is mended or named, and sound data raises no warning."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.errors import InputError, InputWarning

pytestmark = pytest.mark.filterwarnings("error")

FASHION = Path("/usr/share/datasets/fashion-mnist")
Y = [0, 1] * 10


def pixels(*shape, white=255):
    return np.random.default_rng(0).integers(0, white + 1, (20, *shape))


@pytest.mark.parametrize("shape", [(8, 8, 3), (12, 9, 1), (16, 16, 13)])
@pytest.mark.parametrize("convert", [np.uint8, lambda x: x / 255])
def test_channels_first_gives_the_same_data(shape, convert):
    last = convert(pixels(*shape))
    first = last.transpose(0, 3, 1, 2)
    with pytest.warns(InputWarning, match="channels first"):
        data = from_arrays(first[:16], Y[:16], first[16:], Y[16:])
    assert data.fingerprint() == from_arrays(last[:16], Y[:16], last[16:], Y[16:]).fingerprint()
    np.testing.assert_array_equal(data.encode(first[:16]), data.x)
    np.testing.assert_array_equal(data.encode(last[:16]), data.x)


def test_an_unclear_axis_order_is_kept_and_named():
    with pytest.warns(InputWarning, match="If the channels come first"):
        assert from_arrays(pixels(1, 128, 9) / 255, Y).x.shape[1:] == (1, 128, 9)


@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.uint16])
@pytest.mark.parametrize("shape", [(8, 8), (8, 10, 3)])
def test_eight_bit_pixels_in_wider_integers(shape, dtype):
    with pytest.warns(InputWarning, match="from 0 to 255"):
        data = from_arrays(pixels(*shape).astype(dtype), Y)
    assert data.fingerprint() == from_arrays(np.uint8(pixels(*shape)), Y).fingerprint()


@pytest.mark.parametrize("white", [1023, 4095, 65535])
def test_deeper_pixels_run_from_0_to_1(white):
    x = pixels(8, 8, white=white).astype(np.uint16)
    with pytest.warns(InputWarning, match=f"from 0 to {white}"):
        data = from_arrays(x[:16], Y[:16], x[16:], Y[16:])
    np.testing.assert_allclose(data.x_test, x[16:, ..., None] / white, rtol=1e-6)


@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_16_bit_files_use_the_depth_that_they_hold(tmp_path, white):
    levels = np.uint8(pixels(8, 8))
    for row, image in enumerate(levels):
        (tmp_path / str(Y[row])).mkdir(exist_ok=True)
        deep = np.round(image * (white / 255)).astype(np.uint16)
        Image.fromarray(deep).save(tmp_path / f"{Y[row]}/{row:02}.png")
    files = [tmp_path / f"{Y[row]}/{row:02}.png" for row in range(20)]
    np.testing.assert_array_equal(load(tmp_path).encode(files)[..., 0], levels)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pixels(8, 8, 3) * 1.0, "only uint8 pixels are scaled"),
        (pixels(784), "only uint8 pixels are scaled"),
        (pixels(8, 8, white=3000) - 1000, "only uint8 pixels are scaled"),
        (np.uint8(pixels(8, 8, 1, white=1)), "nearly black"),
    ],
)
def test_a_doubtful_scale_is_kept_and_named(x, message):
    with pytest.warns(InputWarning, match=message):
        data = from_arrays(x[:16], Y[:16], x[16:], Y[16:])
    np.testing.assert_array_equal(data.x, x[:16])


def test_a_test_set_on_another_scale():
    x = pixels(8, 8, 1) * 1.0
    with pytest.warns(InputWarning, match="Scale both"):
        from_arrays(x[:16] / 255, Y[:16], x[16:], Y[16:])


@pytest.mark.parametrize("mark", [-1, -100, 255])
def test_examples_without_a_label_are_left_out(mark):
    x, y, client = np.arange(40.0), np.array([0, 1, 2, mark] * 10), np.arange(40) % 3
    with pytest.warns(InputWarning, match=f"10 examples have the label {mark}, .* not used"):
        data = from_arrays(x, y, client=client)
    kept = y != mark
    assert data.fingerprint() == from_arrays(x[kept], y[kept], client=client[kept]).fingerprint()


def test_a_test_set_with_hidden_labels_is_replaced():
    with pytest.warns(InputWarning, match="not used"):
        data = from_arrays(np.arange(20.0), Y, [30.0, 31.0], [-1, -1])
    assert data.fingerprint() == from_arrays(np.arange(20.0), Y).fingerprint()


@pytest.mark.parametrize("labels", [[-1, 1], [0, 255], [-2, -1, 0, 1, 2], list(range(300))])
def test_such_labels_can_be_classes(labels):
    assert from_arrays(np.arange(5.0 * len(labels)), labels * 5).classes == len(labels)


@pytest.mark.parametrize("mark", [-9, -999, 99, "Unlabeled"])
def test_other_codes_for_no_label_are_settled_by_classes(mark):
    if mark == "Unlabeled":
        with pytest.warns(InputWarning, match=f"{mark}, which stands for no label"):
            assert from_arrays(np.arange(30.0), [0, 1, mark] * 10).class_names == ("0", "1")
    else:
        with pytest.raises(InputError, match=f"{mark}, which could be a class.*--classes"):
            from_arrays(np.arange(30.0), [0, 1, mark] * 10)
    data = from_arrays(np.arange(30.0), [0, 1, mark] * 10, classes=[0, 1])
    assert len(data.y) + len(data.y_test) == 20
    assert from_arrays(np.arange(30.0), [0, 1, mark] * 10, classes=[0, 1, mark]).classes == 3
    assert from_arrays(np.arange(500.0), [*range(100)] * 5).classes == 100


def test_minus_one_beside_0_and_1_could_be_either():
    with pytest.warns(InputWarning, match="read as a class"):
        assert from_arrays(np.arange(30.0), [-1, 0, 1] * 10).classes == 3


@pytest.mark.parametrize("copies", [5, 100])
def test_training_rows_in_the_test_set(copies):
    x, y = np.random.default_rng(0).normal(size=(400, 4)), Y * 20
    test = slice(300 - copies, 400 - copies)
    with pytest.warns(InputWarning, match=f"^{copies} of 100 test examples are exact copies"):
        from_arrays(x[:300], y[:300], x[test], y[test])


def test_oversampling_before_the_split():
    x = np.random.default_rng(0).normal(size=(100, 4))
    data = from_arrays(np.tile(x, (3, 1)), Y * 15)
    assert len(data.y_test) == 60 and not np.isin(data.x_test, data.x).any()


@pytest.mark.parametrize("rows", [10, 40, 300, 3000])
@pytest.mark.parametrize("columns", [1, 3, 5, 8])
def test_rows_of_a_few_categories_repeat_by_chance(rows, columns):
    for seed in range(20):
        x = np.random.default_rng(seed).integers(0, 3, (rows, columns))
        data = from_arrays(x, [0, 1] * (rows // 2))
        assert len(data.y_test) == pytest.approx(rows / 5, rel=0.1)
        assert data.group is None or 3**columns > 10 * rows


@pytest.mark.parametrize("source", ["digits", FASHION])
def test_the_usual_data_sets_raise_no_warning(source):
    if source == FASHION and not FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    assert load(source).classes == 10


def test_volumes_with_their_channels_first_are_named():
    with pytest.warns(InputWarning, match="moveaxis"):
        assert from_arrays(pixels(1, 8, 8, 8) / 255, Y).x.shape == (16, 1, 8, 8, 8)


def test_16_bit_images_need_not_be_square():
    x = pixels(8, 12, white=65535).astype(np.uint16)
    with pytest.warns(InputWarning, match="0 to 65535"):
        data = from_arrays(x[:16], Y[:16], x[16:], Y[16:])
    np.testing.assert_allclose(data.x[..., 0], x[:16] / 65535, rtol=1e-6)


def tree(root, folders):
    for number, image in enumerate(pixels(8, 8).astype(np.uint8)):
        folder = root / folders[number % len(folders)]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    return root


@pytest.mark.parametrize(
    ("folders", "clients", "classes"),
    [
        ("zip/a/cat zip/a/dog zip/b/cat zip/b/dog", "a b", "cat dog"),
        ("site1/cat site1/dog site2/eel", "site1 site2", "cat dog eel"),
        ("cat/tom cat/felix dog/rex", "", "cat dog"),
        ("cat/images dog/images", "", "cat dog"),
    ],
)
def test_which_folders_are_sites(tmp_path, folders, clients, classes):
    data = load(tree(tmp_path, folders.split()))
    assert (" ".join(data.client_names), " ".join(data.class_names)) == (clients, classes)


@pytest.mark.parametrize("folders", ["client_0 client_1", "a/png/cat a/png/dog b/png/cat"])
def test_classes_that_may_be_sites_are_named(tmp_path, folders):
    with pytest.warns(InputWarning, match="If they are sites"):
        assert load(tree(tmp_path, folders.split())).classes == 2
