"""What ε says of a run folder: its secret, its budget, its first model and its report."""

import itertools
import re
import shlex
import shutil
import signal
import stat
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.engine import program, runner, secret
from fedfusion_jax.reporting.tables import closing_table
from tests.engine.launching import finish, launch, rounds_saved, rows, run, wait_for_checkpoint

dp = pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
LOUD = ["dp-fedavg:clip=100,noise=5", "dp-fedavg:clip=100,noise=10"]  # the weights are all noise
BUDGET = "dp-fedavg:epsilon=1"
SMALL = {"model": "linear", "clients": 40, "clients_per_round": 20, "examples_per_client": 4}


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr("fedfusion_jax.reporting.plots.save_plots", lambda *_: None)


def train(out, resume=False, **settings):
    return runner.run(SMALL | {"rounds": 2} | settings, runner.Execution(out, resume, devices=1))


def resume(out, flags):
    return main(["run", "--resume", "--devices", "1", "--out", str(out), *shlex.split(flags)])


def weights(folder, algorithm=None, seed=None):
    return ff.load_model(folder, algorithm, seed).variables["params"]["output"]["kernel"].ravel()


def column(folder, name):
    return [float(row[name]) for row in rows(folder / "rounds.csv")]


def epsilon(*stretches):
    """By the library's own accountant, for `(noise, rounds)` at the rate of a half."""
    accountant = dp.rdp.RdpAccountant(np.arange(2, 64, 0.25))
    for noise, rounds in stretches:
        accountant.compose(dp.PoissonSampledDpEvent(0.5, dp.GaussianDpEvent(noise)), rounds)
    return accountant.get_epsilon(1e-5)


def joint_epsilon(text):
    return float(re.search(r"together, .* spend ε = ([\d.]+) at δ = 1e-05", text)[1])


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    out = tmp_path_factory.mktemp("private") / "sweep"
    return out, train(out, algorithm=LOUD, seeds=[0, 1], lr=[0.01, 0.02])


@pytest.fixture(scope="module")
def budgeted(tmp_path_factory):
    return train(tmp_path_factory.mktemp("private") / "run", algorithm=[BUDGET])[0]


def test_each_command_algorithm_seed_and_point_has_noise_and_cohorts_of_its_own(sweep, tmp_path):
    points = [*sweep[1], *train(tmp_path, algorithm=LOUD, seeds=[0, 1], lr=[0.01, 0.02])]
    models = [weights(*each) for each in itertools.product(points, LOUD, (0, 1))]
    # Between 640 independent values, a correlation has a standard deviation of 0.04.
    assert np.abs(np.corrcoef(models) - np.eye(16)).max() < 0.25
    cohorts = {}
    for point in points:
        for row in rows(point / "weights.csv"):
            key = point, row["algorithm"], row["seed"], row["round"]
            cohorts[key] = (*cohorts.get(key, ()), row["client"])
    assert len(set(cohorts.values())) == 32


def test_the_secret_is_in_one_file_that_only_its_owner_reads(tmp_path, monkeypatch):
    derived, derive = [], secret.lane_secrets
    monkeypatch.setattr(
        secret, "lane_secrets", lambda *a: derived.append(derive(*a)) or derived[-1]
    )
    train(tmp_path, algorithm=[BUDGET])
    kept = tmp_path / "checkpoints" / "secret"
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600 and kept.stat().st_size == 32
    forms = [kept.read_bytes()[:8], kept.read_bytes()[:8].hex().encode(), derived[0].tobytes()[:8]]
    for path in set(filter(Path.is_file, tmp_path.rglob("*"))) - {kept}:
        assert not any(form in path.read_bytes() for form in forms), path


def test_the_folder_lists_the_covered_files_and_what_they_spend_together(sweep):
    out, points = sweep
    for folder, each in ((out, 8), (points[0], 4)):
        text = (folder / "PRIVACY.txt").read_text()
        listed = {folder / name for name in re.findall(r"  (\S+): ε = ", text)}
        assert listed == set(folder.rglob("models/*")) and len(listed) == each
        expected = pytest.approx(epsilon((5, each), (10, each)) + 0.005, abs=0.006)
        assert joint_epsilon(text) == expected and joint_epsilon(closing_table(folder)) == expected


def test_a_noise_seed_repeats_a_run_which_says_that_it_is_not_private(tmp_path):
    for name in "ab":
        train(tmp_path / name, algorithm=[f"{BUDGET},noise_seed=7"])
    out = tmp_path / "a"
    assert np.array_equal(weights(out), weights(tmp_path / "b"))
    assert "1.00 (not private)" in closing_table(out)
    assert "Covered by ε:\n  none" in (out / "PRIVACY.txt").read_text()
    assert column(out, "private") == [0, 0] and not (out / "checkpoints" / "secret").exists()
    assert ff.load_model(out).header["privacy"]["private"] is False


def test_a_resume_past_the_budget_is_refused_and_its_advice_works(budgeted, tmp_path, capsys):
    out = Path(shutil.copytree(budgeted, tmp_path / "run"))
    before = (out / "config.toml").read_text()
    for rounds in (5, 7):
        assert resume(out, f"--rounds {rounds}") == 2
        advice = re.search(
            "past its budget.* add (--algorithm .*epsilon=(.*))", capsys.readouterr().err
        )
        assert (out / "config.toml").read_text() == before
        assert resume(out, f"--rounds {rounds} {advice[1]}") == 0
        before, (noise,) = (out / "config.toml").read_text(), set(column(out, "noise"))
        spent = column(out, "epsilon")
        assert spent[:2] == column(budgeted, "epsilon") and spent[-1] <= float(advice[2])
        assert spent[-1] == pytest.approx(epsilon((noise, rounds)), rel=1e-3)
        assert ff.load_model(out).header["privacy"]["epsilon"] == pytest.approx(spent[-1])
        assert len(list(out.glob("models/*"))) == 1
    assert resume(out, f"--algorithm {BUDGET}") == 2  # it cannot be lowered again


def test_a_sweep_over_rounds_resumes_with_each_points_own_plan(tmp_path):
    points = train(tmp_path, algorithm=[BUDGET], rounds=[1, 2])
    assert resume(tmp_path, "") == 0
    assert [column(point, "epsilon")[-1] for point in points] == pytest.approx([1, 1], abs=0.01)


def test_a_first_models_epsilon_is_added_to_within_the_budget(budgeted, tmp_path):
    with pytest.raises(ff.InputError, match=r"already spent ε = 1.*Raise epsilon"):
        train(tmp_path, algorithm=[BUDGET], init_from=str(budgeted))
    train(tmp_path, algorithm=["dp-fedavg:epsilon=2"], init_from=str(budgeted), seeds=[0, 1])
    first, second = ((column(folder, "noise")[0], 2) for folder in (budgeted, tmp_path))
    record = ff.load_model(tmp_path).header["privacy"]
    assert record["private"] and 1.99 < record["epsilon"] <= 2
    assert record["epsilon"] == pytest.approx(epsilon(first, second), rel=1e-3)
    once = pytest.approx(epsilon(first, second, second) + 0.005, abs=0.006)
    assert joint_epsilon(closing_table(tmp_path)) == once
    assert joint_epsilon(closing_table([budgeted, tmp_path])) == once


def test_a_first_model_that_learnt_the_same_data_openly_leaves_no_guarantee(tmp_path):
    train(tmp_path / "open", algorithm=["fedavg"])
    train(tmp_path / "run", algorithm=[BUDGET], init_from=str(tmp_path / "open"))
    assert "(not private)" in closing_table(tmp_path / "run")
    assert not (tmp_path / "open" / "PRIVACY.txt").exists()


def test_a_killed_run_ends_as_an_unbroken_copy_of_its_folder(tmp_path, monkeypatch):
    flags = "--algorithm dp-fedavg:epsilon=4 --model linear --clients-per-round 3 --rounds 40"
    flags += " --resume --checkpoint-every 1 --devices 1"
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    with monkeypatch.context() as patch:  # stopped before its first round
        patch.setattr(program.Program, "compile", Mock(side_effect=KeyboardInterrupt))
        assert run(broken, flags) == 130
    shutil.copytree(broken, whole)
    process = launch(broken, flags)
    wait_for_checkpoint(process, broken, 1)
    process.kill()
    finish(process, (-signal.SIGKILL,))
    assert rounds_saved(broken) < 40
    (broken / "models").mkdir()
    for left in (".metrics.csv.0123abcd.tmp", "models/.a.safetensors.0123abcd.tmp"):
        (broken / left).touch()
    assert [run(out, f"{flags} --checkpoint-every 40") for out in (broken, whole)] == [0, 0]
    (model,) = whole.glob("models/*")
    for name in ("metrics.csv", "weights.csv", "rounds.csv", model.relative_to(whole)):
        assert (broken / name).read_bytes() == (whole / name).read_bytes()
    assert not list(broken.rglob("*.tmp"))


def test_a_folder_of_format_2_reports_loads_and_resumes_but_claims_nothing(tmp_path, capsys):
    """Commit 212d43e wrote it, past its budget, and gave resumed_to_5.csv. Never rewrite it."""
    home = Path(shutil.copytree(Path(__file__).parent / "private_format_2", tmp_path / "old"))
    out = home / "run"
    assert "2.40 (not private)" in closing_table(out) and np.isfinite(weights(out)).all()
    assert resume(out, "") == 0
    assert resume(out, "--rounds 5") == 2 and "epsilon=3.04" in capsys.readouterr().err
    assert resume(out, "--rounds 5 --algorithm dp-fedavg:epsilon=3.04") == 0
    for name in ("train_loss", "clip", "epsilon", "bytes_up"):
        expected = [float(row[name]) for row in rows(home / "resumed_to_5.csv")]
        assert column(out, name) == pytest.approx(expected, rel=2e-4)
    assert main(["report", str(out)]) == 0
    page = (out / "report.html").read_text()
    assert page.count("3.04 (not private)") == 2
    assert ff.load_model(out).header["privacy"]["private"] is False
