"""Real TFDS data on disk. Every download is from a server on this machine's loopback."""

import functools
import gzip
import hashlib
import http.server
import importlib.util
import io
import shutil
import socket
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fedfusion_jax.data import load
from fedfusion_jax.data.tfds import download
from fedfusion_jax.errors import InputError, InputWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*came from the mirror")

FASHION = Path("/usr/share/datasets/fashion-mnist")
TENSORFLOW = importlib.util.find_spec("tensorflow") is not None
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
HIDE_TENSORFLOW = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *a, **k: None if name == "tensorflow" else find(name, *a, **k)
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """By default the mirror is a loopback port that refuses connections."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(download.MIRROR_VARIABLE, f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture
def serve(tmp_path, monkeypatch, offline):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv(download.MIRROR_VARIABLE, base)

        def serve(name, content):
            path = tmp_path / "mirror" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            return f"{base}/{name}"

        yield serve
        server.shutdown()


@pytest.fixture
def without_tensorflow(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(HIDE_TENSORFLOW)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def cifar_rows(rows, labels):
    planes = (b"".join(PIXELS[row, ..., c].tobytes() for c in range(3)) for row in rows)
    return b"".join(bytes(labels(row)) + plane for row, plane in zip(rows, planes, strict=True))


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_equals_its_idx_folder(tmp_path, monkeypatch, serve, without_tensorflow):
    for path in FASHION.glob("*.gz"):  # the first 300 of each split
        data = gzip.decompress(path.read_bytes())
        header, size = (16, 784) if "images" in path.name else (8, 1)
        part = data[:4] + struct.pack(">I", 300) + data[8 : header + 300 * size]
        serve(f"fashion_mnist/{path.name}", gzip.compress(part))
    with pytest.warns(InputWarning, match="not the published ones"):
        data = load("Fashion-MNIST", data_dir=tmp_path / "tfds")
    assert not (tmp_path / "tfds/fashion_mnist").exists()  # where other programs look
    expected = load(tmp_path / "mirror/fashion_mnist")
    for field in ("x", "y", "x_test", "y_test"):
        np.testing.assert_array_equal(getattr(data, field), getattr(expected, field), strict=True)
    assert data.class_names[9] == "Ankle boot"

    shutil.rmtree(tmp_path / "mirror")
    (cache,) = (tmp_path / "tfds/fedfusion-arrays").glob("*.npz")
    cache.write_bytes(cache.read_bytes()[:1000])
    assert load("fashion_mnist", data_dir=tmp_path / "tfds").fingerprint() == data.fingerprint()
    (prepared,) = (tmp_path / "tfds").glob("fedfusion-mirror-*/fashion_mnist")
    shutil.rmtree(prepared)
    assert load("fashion_mnist", data_dir=tmp_path / "tfds").fingerprint() == data.fingerprint()

    monkeypatch.setenv(download.MIRROR_VARIABLE, str(tmp_path / "another"))
    with pytest.raises(InputError, match="Cannot download file:"):
        load("fashion_mnist", data_dir=tmp_path / "tfds")


def test_cifar10(tmp_path, serve, without_tensorflow):
    batches = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
    files = {b: cifar_rows([2 * i, 2 * i + 1], lambda r: [r % 10]) for i, b in enumerate(batches)}
    files["batches.meta.txt"] = "\n".join("jihgfedcba").encode() + b"\n\n"
    serve("cifar10/cifar-10-binary.tar.gz", tar(files))
    data = load("cifar10", data_dir=tmp_path / "tfds")
    np.testing.assert_array_equal(np.concatenate([data.x, data.x_test]), PIXELS)
    assert "".join(data.class_names[label] for label in [*data.y, *data.y_test]) == "jihgfedcbaji"


def test_cifar100_with_coarse_labels_as_clients(tmp_path, serve, without_tensorflow):
    files = {
        "train.bin": cifar_rows(range(10), lambda row: [row % 2, 90 + row]),
        "test.bin": cifar_rows([10, 11], lambda row: [1, 99]),
        "coarse_label_names.txt": "\n".join(f"coarse{n}" for n in range(20)).encode(),
        "fine_label_names.txt": "\n".join(f"fine{n}" for n in range(100)).encode(),
    }
    serve("cifar100/cifar-100-binary.tar.gz", tar(files))
    data = load("cifar100", client_column="coarse_label", data_dir=tmp_path / "tfds")
    np.testing.assert_array_equal(data.x, PIXELS[:10])
    assert [data.class_names[label] for label in data.y] == [f"fine{n}" for n in range(90, 100)]
    assert (data.client.tolist(), data.client_names) == ([0, 1] * 5, ("coarse0", "coarse1"))


PREPARE = """
import io, sys, tensorflow_datasets as tfds
from PIL import Image

def png(side, value):
    Image.new("RGB", (side, side), (value, 0, 7)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()

class Pets(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    def _info(self):
        kind = tfds.features.ClassLabel(names=["dog", "cat"])
        features = tfds.features.FeaturesDict({"photo": tfds.features.Image(), "kind": kind})
        keys = ("photo", "kind")
        return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=keys)
    def _split_generators(self, _):
        kinds = {"train": [0, 1, 0, 1], "validation": [1], "test": [-1, -1]}
        return {split: self._generate_examples(values) for split, values in kinds.items()}
    def _generate_examples(self, kinds):
        for i, kind in enumerate(kinds):
            yield i, {"photo": png(3 + i, 100 + kind), "kind": kind}

Pets(data_dir=sys.argv[1], file_format=sys.argv[2]).download_and_prepare(
    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
)
"""


@pytest.mark.parametrize("file_format", ["parquet", "tfrecord"])
def test_any_prepared_set_loads_without_tensorflow(tmp_path, without_tensorflow, file_format):
    if file_format == "tfrecord":  # only TensorFlow writes these, so PREPARE's output is kept
        shutil.copytree(Path(__file__).parent / "pets_tfrecord", tmp_path / "pets/1.0.0")
    else:
        subprocess.run([sys.executable, "-c", PREPARE, tmp_path, file_format], check=True)
    data = load("pets", data_dir=tmp_path, image_size=2)
    assert (data.class_names, data.x.shape) == (("dog", "cat"), (4, 2, 2, 3))
    assert data.x[:, 0, 0].tolist() == [[100 + label, 0, 7] for label in data.y]
    assert data.y_test.tolist() == [1]
    assert "The validation split serves as the test set." in data.notes


@pytest.mark.skipif(not TENSORFLOW, reason="needs the tensorflow extra")
def test_sentiment140_is_prepared_by_its_own_builder(tmp_path, serve):
    tweets = '0,1,day,q,ann,bad day\n4,2,day,q,bob,good day\n4,3,day,q,ann,"good, good"\n'
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("training.1600000.processed.noemoticon.csv", tweets)
        archive.writestr("testdata.manual.2009.06.14.csv", "4,9,day,q,bob,good\n")
    serve("sentiment140/trainingandtestdata.zip", buffer.getvalue())
    data = load("sentiment140", client_column="user", data_dir=tmp_path / "tfds")
    rows = {
        (
            " ".join(data.encoder.vocabulary[t] for t in x if t),
            data.class_names[y],
            data.client_names[k],
        )
        for x, y, k in zip(data.x, data.y, data.client, strict=True)
    }
    assert rows == {("bad day", "0", "ann"), ("good day", "4", "bob"), ("good , good", "4", "ann")}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnist", r"Cannot download http://127.*`digits`.*IDX folder.*--data-dir"),
        ("yelp_polarity_reviews", r"needs TensorFlow.*fedfusion-jax\[tensorflow\]"),
        ("digts", "neither an existing path nor a TFDS data set. Did you mean digits"),
    ],
)
def test_what_cannot_be_loaded_is_explained(tmp_path, without_tensorflow, name, message):
    with pytest.raises(InputError, match=message):
        load(name, data_dir=tmp_path / "tfds")


@pytest.mark.parametrize("data_dir", ["gs://bucket/tfds", Path("s3://bucket")])
def test_a_remote_data_directory_never_becomes_a_local_folder(tmp_path, monkeypatch, data_dir):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"is remote.*--data-dir"):
        load("mnist", data_dir=data_dir)
    assert not list(tmp_path.iterdir())


def test_a_folder_serves_as_a_mirror(tmp_path, monkeypatch):
    (tmp_path / "my mirror/mnist").mkdir(parents=True)
    (tmp_path / "my mirror/mnist/a.gz").write_bytes(b"content")
    monkeypatch.setenv(download.MIRROR_VARIABLE, str(tmp_path / "my mirror"))
    download.download(download.mirror_url("mnist", "a.gz"), tmp_path / "copy", None)
    assert (tmp_path / "copy").read_bytes() == b"content"


def test_a_download_must_have_the_published_checksum(tmp_path, serve):
    url = serve("file", b"content")
    download.download(url, tmp_path / "file", hashlib.sha256(b"content").hexdigest())
    assert (tmp_path / "file").read_bytes() == b"content"
    with pytest.raises(InputError, match="checksum"):
        download.download(url, tmp_path / "file", hashlib.sha256(b"other").hexdigest())


def test_a_silent_server_is_given_up_on(monkeypatch):
    monkeypatch.setattr(download, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/file"
        with pytest.raises(InputError, match=r"no answer within .* Without a network"):
            download.check_reachable(url)
