import io
from types import SimpleNamespace

import jax
import matplotlib as mpl
import numpy as np
import pytest
from PIL import Image, ImageColor

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting import figures, plots
from fedfusion_jax.results.reader import read_run
from fedfusion_jax.round.state import History
from fedfusion_jax.tasks import TASKS
from tests.results.synthetic import AWKWARD, flat, label_counts, record, regression, write_run


def drawn_rows(axes):
    """An image's rows, by the client named beside each."""
    names = [label.get_text() for label in axes.figure.axes[0].get_yticklabels()]
    return axes.images[0].get_array().filled(np.nan)[np.argsort([int(name) for name in names])]


def test_curves_show_the_mean_and_band_unless_a_seed_diverged(tmp_path):
    records = [
        record("fedavg", 0, [0.1, np.nan, 0.5]),
        record("fedavg", 1, [0.3, np.nan, 0.7]),
        record("fedavg", 2, [0.9, np.nan], diverged=True),
    ]
    (axes,) = plots.plot_curves(write_run(tmp_path, records)).axes
    _, cross, *seeds = (line.get_xydata() for line in axes.lines)
    np.testing.assert_allclose(cross, [[1, 90]])
    np.testing.assert_allclose(seeds, [[[1, 10], [3, 50]], [[1, 30], [3, 70]]], rtol=1e-6)
    assert not axes.collections
    (axes,) = plots.plot_curves(write_run(tmp_path, records[:2])).axes
    (mean,) = axes.lines
    np.testing.assert_allclose(mean.get_xydata(), [[1, 20], [3, 60]])
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((20 - 200**0.5, 60 + 200**0.5))


def test_curves_that_coincide_all_stay_visible(tmp_path):
    records = flat({name: [0.5] for name in ("fedavg", "fedprox", "fednova", "krum")}, rounds=30)
    figure = plots.plot_curves(write_run(tmp_path, records))
    figure.legends[0].remove()
    pixels = np.asarray(Image.open(io.BytesIO(figures.render(figure, "png"))).convert("RGB"), int)
    for colour in figures.COLOURS[:4]:
        assert (np.abs(pixels - ImageColor.getrgb(colour)).sum(2) < 30).sum() > 100


def test_the_main_metric_is_drawn_against_rounds_bytes_and_clients(tmp_path):
    records = [
        regression("fedavg", 0, [9, 5], [1, 2, 3, 4, 5, 50]),
        regression("fedavg", 1, [7, 3], [np.nan] * 6),
    ]
    for given, sent in zip(records, ([10, 20], [30, 40]), strict=True):
        given.history["bytes_up"], given.history["bytes_down"] = np.array(sent), np.array([5, 5])
    run = read_run(write_run(tmp_path, records, unseen=["5"], validation=10))
    (axes,) = plots.plot_curves(run).axes
    assert (axes.get_ylabel(), axes.lines[0].get_xydata().tolist()) == (
        "Validation RMSE",
        [[1, 8], [2, 4]],
    )
    up, down = (axes.lines[0].get_xydata().tolist() for axes in plots.plot_bytes(run).axes)
    assert (up, down) == ([[20, 8], [50, 4]], [[5, 8], [10, 4]])
    (axes,) = plots.plot_clients(run).axes
    assert [sorted(line.get_xdata()) for line in axes.lines] == [[1, 2, 3, 4, 5], [50]]
    assert axes.patches[0].get_bbox().intervalx.tolist() == [2, 4]


def test_participation_counts_each_clients_rounds_and_joins_algorithms_that_agree(tmp_path):
    records = [record(name, 0, [0.5] * 5, cohort=2) for name in ("fedavg", "krum", "centralized")]
    figure = plots.plot_participation(write_run(tmp_path, records))
    chosen = records[0].history["clients"].ravel().tolist()
    assert [bar.get_height() for bar in figure.axes[0].patches] == [*map(chosen.count, range(6))]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["fedavg; krum"]


def test_a_history_is_plotted_with_its_last_vmapped_axis_as_seeds():
    seeds = [record("fedfusion", seed, [0.1 * seed, 0.5]).history for seed in (1, 3)]
    arrays = {name: np.stack([own[name] for own in seeds]) for name in seeds[0]}
    names = ("round", "clients", "weights", "train_loss", "dropped", "evaluated")
    tested = {f"test_{name}": arrays["test_loss"] for name in TASKS["classification"].metrics}
    history = History(
        **{name: arrays[name] for name in names},
        diverged=np.zeros((2, 2), bool),
        outsized=np.full((2, 2), -1),
        report={name: arrays[name] for name in ("allocations", "component_weights")},
        metrics=tested | {"test_accuracy": arrays["test_accuracy"]},
    )
    np.testing.assert_allclose(plots.plot_curves(history).axes[0].lines[0].get_ydata(), [20, 50])
    rates = jax.tree.map(lambda x: np.stack([x, x]), history)
    one = jax.tree.map(lambda x: x[0], history)
    legend = plots.plot_curves({"one": one, "rates": rates}).legends[0]
    assert [text.get_text() for text in legend.get_texts()] == ["one", "rates [0]", "rates [1]"]
    assert plots.plot_components(one).axes[1].get_xlabel() == "Relative to equal weights"
    sized = plots.as_run(one, SimpleNamespace(label_counts=label_counts(1)))
    assert plots.plot_components(sized).axes[2].get_xlabel() == "Relative to FedAvg"
    with pytest.raises(InputError, match="as_run"):
        plots.plot_labels(one)
    with pytest.raises(InputError, match="histories by name"):
        plots.plot_curves([one, one])


def test_scores_show_every_seed_and_their_mean(tmp_path):
    (axes,) = plots.plot_scores(write_run(tmp_path, flat({"fedavg": [0.4, 0.6]}))).axes
    np.testing.assert_allclose(np.hstack([line.get_xdata() for line in axes.lines]), [40, 60, 50])


def test_a_figure_displays_itself_in_a_notebook(tmp_path):
    formatters = pytest.importorskip("IPython.core.formatters")
    figure = plots.plot_labels(write_run(tmp_path, flat({"fedavg": [0.4]})))
    assert formatters.PNGFormatter()(figure).startswith(b"\x89PNG")


def test_labels_and_components_of_a_client_share_a_row(tmp_path):
    fused = record("fedfusion", 0, [0.5] * 3, cohort=5)
    fused.history["fallback"][-1] = True
    figure = plots.plot_components(write_run(tmp_path, [fused]))
    assert figure.get_suptitle() == "fedfusion, seed 0, round 2"
    counts = label_counts(0)[np.sort(fused.history["clients"][1])]
    np.testing.assert_allclose(drawn_rows(figure.axes[0]), counts / counts.sum(1, keepdims=True))
    numbers = np.array([int(label.get_text()) for label in figure.axes[1].get_xticklabels()])
    assert numbers[drawn_rows(figure.axes[1]).argmax(1)].tolist() == list(counts.argmax(1) // 2)


def test_fedavg_weights_are_one_times_fedavg_and_absent_clients_are_gaps(tmp_path):
    partial = record("fedavg", 0, [0.5] * 4, cohort=2)
    grid = drawn_rows(plots.plot_weights(write_run(tmp_path, [partial])).axes[0])
    expected = [[1 if c in ids else np.nan for ids in partial.history["clients"]] for c in range(6)]
    np.testing.assert_allclose(grid, expected, rtol=1e-5)


def test_names_are_drawn_as_typed(tmp_path):
    records = flat({"_fusion$x^$": [0.5]}, rounds=1)
    run = read_run(write_run(tmp_path, records, class_names=AWKWARD))
    assert ">_fusion$x^$<" in figures.render(plots.plot_curves(run), "svg").decode()
    svg = figures.render(plots.plot_components(run), "svg").decode()
    for text in ("&lt;b&gt;x&lt;/b&gt;", "=1+1", "a_b$", "$x^$", "_fusion$x^$, seed 0, round 1"):
        assert f">{text}<" in svg


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_ten_thousand_clients_and_a_hundred_classes_fit_a_page(tmp_path):
    records = [record("fedfusion", 0, [0.1, 0.2], 10_000, 100, cohort=100)]
    run = read_run(write_run(tmp_path, records, shape=(10_000, 100)))
    for plot in (plots.plot_labels, plots.plot_components, plots.plot_weights):
        figure = plot(run)
        assert max(figure.get_size_inches()) < 9
        assert len(figures.render(figure, "svg")) < 300_000


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_saving_survives_a_first_round_that_diverged_and_changes_no_setting(tmp_path):
    broken = record("fedfusion", 0, [np.nan], cohort=1, diverged=True)
    broken.history["fallback"][:] = True
    for name in ("allocations", "weights", "train_loss", "elbo"):
        broken.history[name][:] = np.nan
    before = dict(dict.items(mpl.rcParams))
    paths = plots.save_plots(write_run(tmp_path, [broken]), tmp_path)
    assert [path.name for path in paths] == ["curves.png", "components.png"]
    with Image.open(paths[1]) as image:
        assert image.format == "PNG"
    assert dict(dict.items(mpl.rcParams)) == before


def test_without_fusion_only_curves_are_saved_and_wrong_requests_are_explained(tmp_path):
    run = read_run(write_run(tmp_path, flat({"fedavg": [0.5], "centralized": [0.9]})))
    assert plots.save_plots(run, tmp_path) == [tmp_path / "curves.png"]
    for request, message in [
        (lambda: plots.plot_components(run), "no results of a fusion algorithm"),
        (lambda: plots.plot_bytes(run), "counted its bytes"),
        (lambda: plots.plot_clients(run), "scores by client"),
        (lambda: plots.plot_weights(run, "centralized"), "no client weights"),
        (lambda: plots.plot_weights(run, "krum"), "It has: fedavg, centralized"),
        (lambda: plots.plot_labels(run, seed=4), "no partition for seed 4"),
        (lambda: plots.plot_curves(run, "accuracy"), "Choose from: test_accuracy"),
    ]:
        with pytest.raises(InputError, match=message):
            request()
