"""What the plots draw, against the rows themselves."""

import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import cvmc
from cvmc import plot
from cvmc.core.text import printable
from tests.views import results
from tests.views.results import NAMES, RESULTS

pytestmark = pytest.mark.filterwarnings("ignore:Glyph")
OF_ESTIMATES = [
    "mechanism",
    "residuals",
    "contributions",
    "running",
    "convergence",
    "intervals",
    "gains",
]


def row_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def marked(ax, marker):
    return np.vstack([line.get_xydata() for line in ax.lines if line.get_marker() == marker])


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_mechanism_moves_along_the_least_squares_line(rng, is_weighted):
    y, u = results.square(rng, 200)
    w = rng.uniform(0.5, 2, 200) if is_weighted else np.ones(200)
    ax = plot.mechanism(cvmc.estimate(y, u, 0.5, weights=w if is_weighted else None))
    line = np.poly1d(np.polyfit(u, y, 1, w=w**0.5))
    assert_allclose(ax.collections[0].get_offsets(), np.c_[u, y])
    assert_allclose(ax.lines[0].get_ydata(), line(ax.lines[0].get_xdata()))
    assert_allclose(marked(ax, "s"), [np.average([u, y], axis=1, weights=w)])
    assert_allclose(marked(ax, "o"), [[0.5, line(0.5)]])


def test_an_audit_shows_efficiencies_and_marks_the_biased(rng):
    result = results.audited(rng)
    ax = plot.audit(result)
    names = row_names(ax)
    assert names[:2] == ["loc: pathwise", "loc: stl"]
    shown = {names[int(row)]: x for x, row in marked(ax, "o")}
    assert shown["log_scale: stl"] == pytest.approx(result.efficiency[1, 1])
    assert (
        sum("biased" in text.get_text() for text in ax.findobj(Text)) == (~result.agrees).sum() > 0
    )


def test_several_controls_are_shown_together_or_one_at_a_time(rng):
    g = rng.normal(size=(300, 2))
    y = np.exp(g[:, 0] / 2) - 2 * g[:, 1]
    result = cvmc.estimate(y, {"a": g[:, 0], "b": g[:, 1]}, 0, fit="ols")
    value, a, b = np.linalg.lstsq(np.c_[np.ones(300), g], y)[0]
    fitted = value + g @ [a, b]
    assert_allclose(plot.mechanism(result).collections[0].get_offsets(), np.c_[fitted, y])
    assert_allclose(plot.residuals(result).collections[0].get_offsets(), np.c_[fitted, y - fitted])
    alone = plot.mechanism(result, control="b")
    assert_allclose(alone.collections[0].get_offsets(), np.c_[g[:, 1], y - a * g[:, 0]])
    assert_allclose(marked(alone, "s"), [[g[:, 1].mean(), np.mean(y - a * g[:, 0])]])
    moves = plot.contributions(result)
    widths = dict(zip(row_names(moves), (bar.get_width() for bar in moves.patches)))
    assert_allclose([widths["a"], widths["b"]], -g.mean(axis=0) * [a, b])
    shares = [bar.get_width() for bar in plot.contributions(result, to="variance").patches]
    assert_allclose(sum(shares), 100 * np.var(fitted) / np.var(y))


def test_the_bars_of_many_controls_add_up_to_the_whole_move(rng):
    result = results.wide(rng, 1, 60)
    ax = plot.contributions(result)
    assert row_names(ax)[-1] == "46 others"
    assert_allclose(sum(bar.get_width() for bar in ax.patches), result.value - result.plain.value)


def test_many_rows_draw_few_dots_and_enlarge_the_move(rng):
    ax = plot.mechanism(cvmc.estimate(*results.square(rng, 1_000_000), 0.5))
    assert len(ax.collections[0].get_offsets()) <= 1024
    (inset,) = ax.child_axes
    assert np.ptp(inset.get_xlim()) == pytest.approx(2 * abs(marked(ax, "s")[0, 0] - 0.5))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_running_estimate_is_the_cumulative_mean(rng, is_weighted):
    y, u = results.square(rng, 5000)
    w = rng.uniform(0.5, 2, 5000) if is_weighted else np.ones(5000)
    result = cvmc.estimate(y, u, 0.5, weights=w if is_weighted else None)
    ax = plot.running(result, confidence_level=0.8)
    adjusted = y - result.coefficients[0] * (u - 0.5)
    for curve, band, rows, each in zip(
        ax.lines, ax.collections, (y, adjusted), (result.plain, result)
    ):
        means = np.cumsum(w * rows) / np.cumsum(w)
        assert_allclose(curve.get_ydata(), means[curve.get_xdata().astype(int) - 1])
        corners = band.get_paths()[0].vertices
        last = corners[corners[:, 0] == 5000, 1]
        assert_allclose([last.min(), last.max()], each.confidence_interval(0.8))


def test_a_function_of_the_means_has_a_running_estimate_too(rng):
    y = rng.random((3000, 2))
    (curve,) = plot.running(cvmc.estimate(y).apply(lambda m: m[0] - m[1])).lines
    means = np.cumsum(y[:, 0] - y[:, 1]) / np.arange(1, 3001)
    assert_allclose(curve.get_ydata(), means[curve.get_xdata().round().astype(int) - 1], atol=1e-12)


def test_convergence_pools_the_repeats_of_each_length(rng):
    runs = [cvmc.estimate(*results.square(rng, n), 0.5) for n in (400, 100, 400, 100)]
    errors = np.reshape([run.value - 1 / 3 for run in runs], (2, 2))[:, ::-1]
    ax = plot.convergence({"runs": runs, "given": {10: 0.5, 5: 1}}, reference=1 / 3)
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert_allclose(ax.lines[0].get_xydata(), np.c_[[100, 400], np.mean(errors**2, axis=0) ** 0.5])
    assert_allclose(ax.lines[1].get_xydata(), [[5, 1], [10, 0.5]])


def test_an_extended_error_stops_at_the_noise_of_an_estimated_mean(rng):
    result = results.estimated_mean(rng)
    _, plain, _, adjusted = (line.get_xydata() for line in plot.convergence(result).lines)
    assert_allclose(plain[:, 1], result.plain.standard_error * (result.n / plain[:, 0]) ** 0.5)
    assert (adjusted[:, 1] > result.draft.mean_noise[0]).all()


def test_intervals_share_an_axis_only_where_they_would_show(rng):
    y, u = results.square(rng, 500)
    alike = cvmc.estimate(np.c_[y, y * u], u, 0.5)
    bars = np.array(plot.intervals(alike, confidence_level=0.5).collections[1].get_segments())
    assert_allclose(bars[..., 0].T, alike.confidence_interval(0.5))
    unlike = cvmc.estimate(np.c_[y, 1e6 * y], u, 0.5)
    moves = (unlike.plain.value - unlike.value) / unlike.plain.standard_error
    assert_allclose(marked(plot.intervals(unlike), "s")[:, 0], moves)


def test_gains_of_a_summary_and_of_many_targets(rng):
    summary = results.summary(rng)
    ax = plot.gains(summary)
    assert row_names(ax) == list(summary.names)
    assert_allclose(marked(ax, "o")[:, 0], summary.gain)
    assert_allclose(marked(ax, "^")[:, 0], summary.gain_sd)
    many = results.wide(rng, 100, 1)
    ranked = np.sort(np.minimum(many.variance_reduction_factor, 1e8))[::-1]
    assert_allclose(marked(plot.gains(many), "o")[:, 1], ranked)


def test_a_comparison_marks_the_biased_and_lists_the_refused(rng):
    result = results.compared(rng)
    ax = plot.comparison(result)
    assert row_names(ax) == ["plain", "linear", "wrong mean", "refused"]
    assert_allclose(marked(ax, "o")[1], [result["linear"].efficiency, 1])
    assert marked(ax, "s")[:, 1].tolist() == [2]
    assert [note.get_text().split()[-1] for note in ax.texts[2:]] == ["biased", "refused"]


def test_an_allocation_shows_each_set_and_each_models_runs(rng):
    plan = results.planned()
    ax = plot.allocation(plan)
    draws = [int(label.get_text().replace(",", "")) for label in ax.get_xticklabels()]
    members = [tuple(dots.get_offsets()[:, 1]) for dots in ax.collections[1::2]]
    assert dict(zip(members, draws)) == plan.model_sets
    result = results.several_models(rng)
    notes = [note.get_text().split()[0] for note in plot.allocation(result).texts]
    assert notes == [f"{runs:,}" for runs in result.details["draws"].values()]


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_names_stay_text(rng, name):
    result = results.named(rng, [name, "other"])
    drawn = [
        plot.mechanism(result, control=name),
        plot.contributions(result),
        plot.convergence({name: result}),
        plot.allocation(results.several_models(rng, [name, "b", "c"])),
    ]
    for ax in drawn:
        ax.figure.savefig(io.BytesIO(), format="raw", dpi=20)
        shown = [text for text in ax.findobj(Text) if text.get_text() == printable(name)]
        assert shown
        assert not any(text.get_parse_math() for text in shown)


@pytest.mark.parametrize("name", OF_ESTIMATES)
def test_plots_use_the_axes_given_and_leave_matplotlib_alone(rng, name):
    result, ax, before = results.softplus(rng), Figure().subplots(), dict(matplotlib.rcParams)
    assert getattr(plot, name)(result, ax=ax) is ax
    assert ax.has_data()
    assert dict(matplotlib.rcParams) == before
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("kind", "draw", "message"),
    [
        ("no controls", plot.mechanism, "lists no controls"),
        ("survey", plot.running, "no running estimate"),
        ("withheld", plot.convergence, "no positive error"),
        ("exact", plot.allocation, "one model"),
        ("exact", plot.comparison, "cvmc.compare"),
        ("allocation", plot.gains, "type Allocation"),
        ("exact", lambda r: plot.running(r, target="y"), "Give one of 'value'"),
        ("exact", lambda r: plot.mechanism(r, control=1), "control is 1"),
        ("exact", lambda r: plot.intervals(r, confidence_level=95), "Give a fraction"),
        ("exact", lambda r: plot.gains(r, ax="left"), "ax has type str"),
        ("exact", lambda r: plot.convergence({"a": [1, 2]}), "list of estimates"),
    ],
)
def test_what_cannot_be_drawn_is_explained_and_opens_no_figure(rng, kind, draw, message):
    with pytest.raises(cvmc.InputError, match=message):
        draw(RESULTS[kind](rng))
    assert not pyplot.get_fignums()


def test_a_summary_is_plotted_and_reported_without_autodiff_or_a_display(tmp_path):
    script = f"""
import sys, numpy as np, cvmc
draws = {{"x": np.random.default_rng(1).logistic(size=(2, 200))}}
score = lambda draw: {{"x": -np.tanh(draw["x"] / 2)}}
table = cvmc.mcmc.summary(draws, model=score, support="real")
cvmc.report(table, {str(tmp_path / "report.html")!r})
assert "matplotlib.pyplot" not in sys.modules
cvmc.plot.gains(table)
assert not {{"jax", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
