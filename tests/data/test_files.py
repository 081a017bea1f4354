"""IDX folders, .npz archives and folders of images."""

import gzip
import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.errors import InputError

FASHION = Path("/usr/share/datasets/fashion-mnist")
X = np.random.default_rng(0).integers(0, 256, (10, 4, 6), np.uint8)
Y = np.array([1, 2] * 5, np.uint8)
IMAGES = struct.pack(">4I", 2051, 10, 4, 6) + X.tobytes()
LABELS = struct.pack(">2I", 2049, 10) + Y.tobytes()


def write_idx(folder, images=IMAGES, labels=LABELS):
    (folder / "train-images-idx3-ubyte").write_bytes(images)
    (folder / "train-labels-idx1-ubyte").write_bytes(labels)
    return folder


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "name", ["{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte", "Emnist-{}-{}-idx{}-UBYTE"]
)
def test_idx_under_its_usual_names(tmp_path, name, pack):
    for split in ("train", "t10k"):
        (tmp_path / name.format(split, "images", 3)).write_bytes(pack(IMAGES))
        (tmp_path / name.format(split, "labels", 1)).write_bytes(pack(LABELS))
    data = load(tmp_path)
    np.testing.assert_array_equal(data.x, X[..., None], strict=True)
    assert (data.y_test.tolist(), data.class_names, data.notes) == ([0, 1] * 5, ("1", "2"), ())


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_has_its_published_statistics():
    data = load(FASHION)
    assert (data.x.shape, data.x_test.shape) == ((60_000, 28, 28, 1), (10_000, 28, 28, 1))
    assert np.bincount(data.y).tolist() == [6000] * 10
    assert data.x.mean() / 255 == pytest.approx(0.2860, abs=1e-4)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images": IMAGES[:-1]}, "truncated after 239"),
        ({"images": IMAGES + b"\0"}, "has more"),
        ({"images": b""}, "truncated"),
        ({"images": gzip.compress(IMAGES)[:-9]}, "truncated"),
        ({"images": b"<html>Not found</html>"}, "not an IDX file"),
        ({"images": struct.pack(">4I", 2051, 2**31, 2**10, 2**10)}, "limit is"),
        ({"labels": struct.pack(">2I", 2049, 9) + bytes(9)}, "10 images but .* 9 labels"),
    ],
)
def test_bad_idx_files_are_explained(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load(write_idx(tmp_path, **files))


def test_half_a_test_set_is_refused(tmp_path):
    (write_idx(tmp_path) / "t10k-images-idx3-ubyte").write_bytes(IMAGES)
    with pytest.raises(InputError, match="no test labels"):
        load(tmp_path)


@pytest.mark.parametrize("names", [("x", "y"), ("x_train", "y_train"), ("X", "Y")])
def test_npz_equals_its_arrays(tmp_path, names):
    rest = {"x_test": X[:2], "y_test": Y[:2], "client": np.array(list("aabbccddee"))}
    np.savez_compressed(tmp_path / "a.npz", **dict(zip(names, (X, Y), strict=True)), **rest, w=Y)
    data = load(tmp_path / "a.npz")
    assert data.fingerprint() == from_arrays(X, Y, **rest).fingerprint()
    assert data.notes == ("These arrays in a.npz are not used: 'w'.",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": X, "y": Y}, "no array named x or x_train; it holds 'images', 'y'"),
        ({"x": X, "x_train": X, "y": Y}, "both stand for x"),
        ({"x": X, "y": Y.astype(object)}, "pickled"),
        ({"x": X, "y": Y[1:]}, "a.npz: x has 10 examples but y has 9"),
    ],
)
def test_bad_npz_files_are_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.npz")


def test_the_size_of_an_npz_is_checked_from_its_headers(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(InputError, match="FEDFUSION_MAX_DATA_GB"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_never_misread(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, x=X, y=Y)
    whole, expected = path.read_bytes(), load(path).fingerprint()
    for position in range(len(whole)):
        flipped = whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :]
        for damaged in (whole[:position], flipped):
            path.write_bytes(damaged)
            try:
                assert load(path).fingerprint() == expected
            except InputError as error:
                assert "a.npz" in str(error)


def write_images(folder, images, labels, suffix=".png"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{number}{suffix}")
    return folder


def test_images_by_class(tmp_path):
    write_images(tmp_path, X, ["train"] * 5 + ["truck"] * 5, ".PNG")
    for litter in ("train/.DS_Store", "train/._0.png", "truck/Thumbs.db", "truck/notes.txt"):
        (tmp_path / litter).write_text("not an image")
    data = load(tmp_path)
    assert data.fingerprint() == from_arrays(X, ["train"] * 5 + ["truck"] * 5).fingerprint()
    assert data.notes[0].endswith("not used: 'truck/notes.txt'.")
    np.testing.assert_array_equal(data.encode([tmp_path / "truck/7.PNG"])[0, ..., 0], X[7])


def test_train_and_test_folders_of_mixed_sizes_and_modes(tmp_path):
    red, grey = np.full((4, 6, 3), (255, 0, 0), np.uint8), np.full((9, 9), 100 * 257, np.uint16)
    write_images(tmp_path / "Train", [red, grey], "ab")
    write_images(tmp_path / "val", [np.zeros((2, 2, 4), np.uint8)], "b")
    with pytest.raises(InputError, match=r"is 6×4 and .* is 9×9.*--image-size"):
        load(tmp_path)
    data = load(tmp_path, image_size=1)
    assert data.x.reshape(2, 3).tolist() == [[255, 0, 0], [100, 100, 100]]
    assert (data.x_test.ravel().tolist(), data.y_test.tolist()) == ([255, 255, 255], [1])


@pytest.mark.parametrize("layout", ["{split}/{site}", "{site}/{split}"])
def test_sites_with_their_own_test_images(tmp_path, layout):
    for site, rows in (("lyon", slice(0, 4)), ("oslo", slice(4, 8))):
        write_images(tmp_path / layout.format(split="train", site=site), X[rows], ["no", "yes"] * 2)
    write_images(tmp_path / layout.format(split="test", site="oslo"), X[8:], ["NO", "Yes"])
    data = load(tmp_path)
    assert (data.client_names, data.class_names) == (("lyon", "oslo"), ("no", "yes"))
    np.testing.assert_array_equal(data.x[..., 0], X[[0, 2, 1, 3, 4, 6, 5, 7]])
    assert (data.y.tolist(), data.client.tolist()) == ([0, 0, 1, 1] * 2, [0] * 4 + [1] * 4)
    assert (data.y_test.tolist(), data.client_test.tolist()) == ([0, 1], [1, 1])


def test_sites_may_lack_a_class_and_share_a_test_set(tmp_path):
    for site, labels in (("lyon", "ab"), ("oslo", "bc"), ("porto", "aa")):
        write_images(tmp_path / "train" / site, X[:2], labels)
    assert load(tmp_path / "train").client_names == ("lyon", "oslo", "porto")
    data = load(write_images(tmp_path / "test", X[2:4], "ac").parent)
    assert (data.class_names, data.y_test.tolist()) == (("a", "b", "c"), [0, 2])
    assert data.client_test is None


@pytest.mark.parametrize("inner", [("{}1", "{}2"), ("images", "images"), ("train", "test")])
def test_other_folders_inside_a_class_are_not_classes(tmp_path, inner):
    for label in ("cat", "dog"):
        write_images(tmp_path / label, X[:4], [name.format(label) for name in inner] * 2)
    data = load(tmp_path)
    assert (data.class_names, data.client) == (("cat", "dog"), None)


def test_photographs_are_turned_upright(tmp_path):
    write_images(tmp_path / "train", X[:2], "ab")
    (tmp_path / "test/a").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6  # stored a quarter turn anticlockwise
    Image.fromarray(np.rot90(X[0])).save(tmp_path / "test/a/0.png", exif=exif)
    np.testing.assert_array_equal(load(tmp_path).x_test[0, ..., 0], X[0])


def test_bad_image_folders_are_explained(tmp_path):
    with pytest.raises(InputError, match="no subfolders of images"):
        load(tmp_path)
    write_images(tmp_path, X, Y)
    with pytest.raises(InputError, match="limit is"):
        load(tmp_path, image_size=10**7)
    broken = tmp_path / "2/3.png"
    for length in (60, 0):
        broken.write_bytes(broken.read_bytes()[:length])
        with pytest.raises(InputError, match=r"Cannot read the image .*3\.png"):
            load(tmp_path)


def test_wrong_sources_and_options_are_explained(tmp_path):
    (tmp_path / "a.pkl").touch()
    for source, options, message in [
        ("nowhere/a.csv", {}, "does not exist"),
        (tmp_path / "a.pkl", {}, "not a kind of file"),
        (X, {}, "from_arrays"),
        ("digits", {"client_column": "writer"}, "client_column cannot apply"),
    ]:
        with pytest.raises(InputError, match=message):
            load(source, **options)
