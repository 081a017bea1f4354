import struct
import sys

import numpy as np
import pytest

from fedfusion_jax.engine.tensorboard import TensorBoardLog
from fedfusion_jax.errors import InputError
from tests.results.synthetic import record


def events(path):
    """Each TFRecord is a length, a checksum, the content and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    content = path.read_bytes()
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def test_blocks_are_logged_by_round_inside_the_folder(tmp_path):
    pytest.importorskip("tensorboardX")
    history = record("fedfusion", 3, [0.25, np.nan, 0.5]).history
    history |= {"drift": np.arange(3), "test_top2": history["test_accuracy"], "gaps": np.eye(3)}
    log = TensorBoardLog(tmp_path / "log")
    for block in (slice(0, 2), slice(2, 3)):
        log.write("../rule.py:fusion", 3, {name: rows[block] for name, rows in history.items()})
    log.close()
    (path,) = (tmp_path / "log").glob("*/seed-3/events.*")
    logged = [(v.tag, e.step, v.simple_value) for e in events(path) for v in e.summary.value]
    assert [row[1:] for row in logged if row[0] == "test/accuracy"] == [(1, 0.25), (3, 0.5)]
    assert [step for tag, step, _ in logged if tag == "fusion/elbo"] == [1, 2, 3]
    assert {("reported/drift", 3, 2), ("test/top2", 3, 0.5), ("reported/gaps", 1, 0)} <= set(logged)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(InputError, match=r"fedfusion-jax\[tensorboard\]"):
        TensorBoardLog(tmp_path)
