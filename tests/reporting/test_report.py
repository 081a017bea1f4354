import dataclasses
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting import comparison, details
from fedfusion_jax.reporting.report import write_report
from fedfusion_jax.results.reader import read_run
from tests.results.synthetic import AWKWARD, flat, record, regression, with_empty_places, write_run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_page_stands_alone_keeps_names_as_text_and_has_its_files_beside_it(tmp_path):
    records = flat({"fedavg": [0.4, 0.5], "<b>fusion</b>": [0.6, 0.8]})
    write_run(tmp_path, records, class_names=AWKWARD, dataset="<script>x</script>")
    assert write_report([tmp_path], target=0.6) == tmp_path / "report.html"

    page = Page(tmp_path / "report.html")
    assert not page.tags & {"b", "script", "link"}
    assert {*AWKWARD, "<b>fusion</b>", "<script>x</script>"} <= set(page.texts)
    assert {"70.0 ± 14.1", "+25.0", "Rounds to 60%"} <= set(page.texts)
    assert "21.0 ± 4.2" in page.texts  # the worst client has 0.3 of the test accuracy
    assert "These runs do not use the same data." not in page.texts
    assert [link[:19] for link in page.links] == ["data:image/svg+xml;"] * 4
    for name in ("curves", "labels", "components", "weights"):
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert "+25.0" in (tmp_path / "table.md").read_text(encoding="utf-8")
    assert "$+$25.0" in (tmp_path / "table.tex").read_text(encoding="utf-8")


def test_the_page_shows_whatever_only_some_algorithms_measure_and_report(tmp_path, unrendered):
    records = flat({"fedavg": [0.4], "mine": [0.5]}, rounds=2)
    records[1].history.update(
        {"test_top2": np.full(2, 0.625), "<b>$x^$": np.array([1, 4321.5]), "gaps": np.eye(2)}
    )
    page = Page(write_report(write_run(tmp_path, records)))
    assert {"top2", "0.6250", "mine: <b>$x^$", "4321.5", "[0. 1.]"} <= set(page.texts)
    assert "reported.pdf" in page.texts and "reported-2.pdf" not in page.texts


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("sizes", [[3, 1, 0], [0, 0, 0]])
def test_cohorts_of_any_size_are_reported(tmp_path, sizes):
    given = with_empty_places(record("fedfusion", 0, [0.5] * 3, cohort=3), sizes)
    page = Page(write_report(write_run(tmp_path, [given])))
    assert ("components.pdf" in page.texts) == any(sizes)


def test_a_regression_over_sites_has_its_warnings_clients_and_any_metric(tmp_path, unrendered):
    records = [regression("fedavg", 0, [4]), regression("fedfusion", 0, [2], [7, 8, 9, 1, 1, 1])]
    names = [*AWKWARD, "e", "f"]
    extra = {"warnings": ["<b>Mind</b> this."]}
    write_run(tmp_path, records, (6, 1), ["all"], names, extra, names, ["f"], task="regression")
    page = Page(write_report(tmp_path, metric="R2"))
    assert "b" not in page.tags and "labels.pdf" not in page.texts
    assert {"<b>Mind</b> this.", "R²", "+0.12", "RMSE by client", "f (unseen)"} <= set(page.texts)
    row = [text for text in page.texts if text]
    assert row[row.index("=1+1") :][2:5] == ["11", "2.000", "8.000"]
    with pytest.raises(InputError, match="Did you mean rmse"):
        write_report(tmp_path, metric="rms")


@pytest.mark.parametrize(
    ("vae_steps", "expected"), [(0, {1: [0, 2], 2: [1]}), (9, {1: [2], 2: [1]})]
)
def test_clients_share_their_latest_component_unless_those_are_renumbered(
    tmp_path, vae_steps, expected
):
    given = record("fedfusion", 0, [0.5] * 3, cohort=2)
    given.history["clients"] = np.array([[0, 1], [1, 2], [0, 1]])
    given.history["allocations"] = np.eye(15)[np.array([[1, 0], [2, 1], [0, 0]])]
    given.history["vae_steps"][:] = vae_steps
    run = read_run(write_run(tmp_path, [with_empty_places(given, [2, 2, 0])]))
    assert details.component_members(*comparison.list_series([run])) == expected


def test_the_manuals_example_runs(tmp_path, monkeypatch, unrendered):
    manual = (Path(__file__).parents[2] / "docs" / "results.md").read_text("utf-8")
    own = {"test_examples": np.ones(6, int), "test_accuracy": np.arange(6) / 10}
    records = [
        dataclasses.replace(r, by_client=own) for r in flat({"fedavg": [0.5], "fedbn": [0.6]})
    ]
    for given in records:
        given.history["test_auc"] = given.history["test_accuracy"]
    monkeypatch.chdir(tmp_path)
    write_run(Path("runs/a"), records, sites=list("aaabbb"))
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0], names := {})
    assert names["by_site"]["fedbn"].tolist() == pytest.approx([0.1, 0.4])
    assert "AUC minus that of fedbn" in Path("paper/report.html").read_text("utf-8")


def test_a_sweep_over_data_is_compared_with_a_warning(tmp_path, unrendered):
    sweep = tmp_path / "sweep"
    write_run(sweep / "0", flat({"fedavg": [0.4]}), partition="iid")
    write_run(sweep / "1", flat({"fedavg": [0.6]}), partition="shards:2")
    (sweep / "config.toml").write_text("format_version = 1\n")
    page = Page(write_report(sweep, out=tmp_path / "paper" / "all.html"))
    assert "These runs do not use the same data." in page.texts
    assert {"fedavg (partition=iid)", "fedavg (partition=shards:2)"} <= set(page.texts)
    assert "Difference" not in page.texts
    written = {path.stem for path in (tmp_path / "paper").glob("*.pdf")}
    assert written == {"scores", "curves", "curves-2", "labels", "labels-2"}


def test_a_large_sweep_gets_a_plot_of_curves_for_each_algorithm(tmp_path, unrendered):
    records = flat({"fedavg": [0.4], "krum": [0.5]})
    runs = [write_run(tmp_path / str(size), records, batch_size=size) for size in range(1, 7)]
    page = Page(write_report(runs, out=tmp_path / "out"))
    assert {"fedavg", "krum", "curves.pdf", "curves-2.pdf"} <= set(page.texts)
    assert "curves-3.pdf" not in page.texts


def test_a_wrong_folder_or_destination_is_explained(tmp_path, unrendered):
    with pytest.raises(InputError, match="no such folder"):
        write_report([tmp_path / "missing"])
    with pytest.raises(InputError, match="no results yet"):
        write_report(write_run(tmp_path / "empty", []))
    run = write_run(tmp_path / "run", flat({"fedavg": [0.4]}))
    with pytest.raises(InputError, match="Cannot write the report"):
        write_report(run, out=run / "metrics.csv")
    assert (run / "metrics.csv").read_text().startswith("algorithm,")
