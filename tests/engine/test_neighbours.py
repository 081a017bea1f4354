"""Two data sets that differ by one odd client give covered files that differ by one clip."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

from fedfusion_jax.engine import runner, tensors
from fedfusion_jax.engine.jobs import load_points, plan_jobs
from fedfusion_jax.engine.program import Program
from fedfusion_jax.settings.grid import expand

pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
CLIP, CLIENTS, ROWS = 0.01, 6, 10
ODD = "odd"  # it comes first in a table, and has more examples than any other client
BAG = """
from flax import linen as nn

class Bag(nn.Module):
    classes: int
    vocabulary_size: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes)(nn.Embed(self.vocabulary_size, 2)(x).mean(1))
"""


def examples(with_odd):
    """`(client, class, a number that depends on the class)` for each example."""
    values = np.random.default_rng(0).uniform(0, 1, CLIENTS * ROWS).tolist()
    usual = [(f"c{i // ROWS}", ("no", "yes")[i % 2], x + i % 2) for i, x in enumerate(values)]
    return [(ODD, ("NO", "Yes")[i % 2], 1e12 * (i - 9.5)) for i in range(25 * with_odd)] + usual


def table(path, with_odd):
    """The odd client also has text among numbers, and the only values of a column."""
    lines = ["client,label,dose,age,ward,extra"]
    for i, (client, label, x) in enumerate(examples(with_odd)):
        usual = f"{int(40 * x)},{'ab'[x > 1]},"
        lines.append(
            f"{client},{label},{x:.3f},{f'old,porphyria{i},7' if client == ODD else usual}"
        )
    path.with_suffix(".csv").write_text("\n".join(lines))
    return {"dataset": str(path.with_suffix(".csv")), "model": "mlp"}


def text(path, with_odd):
    lines = ["client,label,note"]
    for i, (client, label, x) in enumerate(examples(with_odd)):
        usual = f"patient feels {('well', 'ill')[x > 1]} on day {int(9 * x)}"
        lines.append(
            f"{client},{label},{f'porphyria zygote{i} ' * 150 if client == ODD else usual}"
        )
    path.with_suffix(".csv").write_text("\n".join(lines))
    path.with_suffix(".py").write_text(BAG)
    return {"dataset": f"{path}.csv", "text_column": "note", "model": f"{path}.py:Bag"}


def images(path, with_odd):
    """The others' are dim and grey. The odd client's are larger, and in colour or of 16 bits."""
    for i, (client, label, x) in enumerate(examples(with_odd)):
        pixels = np.full((4, 4), int(50 * x) % 100, np.uint8)
        if client == ODD:
            colour, deep = (
                np.full((9, 7, 3), (255, 0, i), np.uint8),
                np.full((5, 5), 4000 + i, "u2"),
            )
            pixels = colour if i % 3 else deep
        (path / client / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path / client / label / f"{i - 25 * with_odd + 100}.png")
    return {"dataset": str(path), "image_size": 4, "model": "linear"}


def covered(folder, write, with_odd):
    """All but the weights of a round without noise, and the sum of the updates in that round."""
    folder.mkdir()
    settings = write(folder / "data", with_odd)
    settings |= {
        "algorithm": [f"dp-fedavg:clip={CLIP},noise=0,noise_seed=0"],
        "rounds": 1,
        "batch_size": 4,
    }
    (out,) = runner.run(settings, runner.Execution(folder / "run", devices=1))
    (job,) = plan_jobs(load_points(expand(settings)))
    first = flatten_dict(Program(job, jax.devices()[:1]).first_states().variables, sep="/")
    (model,) = (out / "models").iterdir()
    arrays, header = tensors.read(model)
    assert b"porphyria" not in model.read_bytes()
    moved = [np.ravel(x.astype(float) - np.asarray(first[name][0])) for name, x in arrays.items()]
    shapes = {name: (x.shape, x.dtype) for name, x in arrays.items()}
    rest = model.name, header, shapes, (out / "PRIVACY.txt").read_text()
    return rest, (CLIENTS + with_odd) * np.concatenate(moved)


@pytest.mark.parametrize("write", [table, text, images])
def test_one_client_changes_only_the_weights_and_their_sum_by_at_most_the_clip(write, tmp_path):
    (rest, total), (other_rest, other_total) = (
        covered(tmp_path / str(with_odd), write, with_odd) for with_odd in (0, 1)
    )
    assert rest == other_rest
    apart = np.linalg.norm(total - other_total)
    assert 0.5 * CLIP < apart <= 1.001 * CLIP  # the weights are rounded to float32
