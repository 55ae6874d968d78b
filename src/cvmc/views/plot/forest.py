"""The forest plot of a posterior: each quantity's credible interval."""

from typing import TYPE_CHECKING

import numpy as np

from cvmc.mcmc import Summary
from cvmc.views.plot import canvas
from cvmc.views.plot.canvas import ADJUSTED, MOST_ROWS
from cvmc.views.plot.selection import NothingToPlot, require_result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def forest(result: Summary, ax: "Axes | None" = None) -> "Axes":
    """Show the credible interval of each quantity, with a dot at its median.

    The line runs between the outermost of the summary's quantiles. With four levels or more, a
    thick line joins the next two. Without the median, the dot is at the mean. Of more than 40
    quantities, those that the printed table would show are drawn.

    Parameters
    ----------
    result : MCMC summary
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Examples
    --------
    >>> import cvmc
    >>> draws = {"x": np.random.default_rng(1).logistic(size=(4, 200))}
    >>> score = lambda draw: {"x": -np.tanh(draw["x"] / 2)}
    >>> cvmc.plot.forest(cvmc.mcmc.summary(draws, model=score, support="real")).get_xlabel()
    'median and 90% credible interval'
    """
    table = require_result(result, Summary, "cvmc.mcmc.summary")
    if len(table.levels) < 2:
        raise NothingToPlot("A credible interval needs two quantiles, as quantiles=(0.05, 0.95).")
    shown, levels = table.shown_rows(MOST_ROWS), np.sort(table.levels)
    points = table.quantiles[shown][:, np.argsort(table.levels)].T
    has_median = 0.5 in levels[1:-1]
    centres = points[levels == 0.5][0] if has_median else table.mean[shown]
    ax, rows = canvas.axes_for(ax, len(shown)), np.arange(len(shown))
    canvas.intervals(ax, np.array([centres, points[0], points[-1]]), rows, ADJUSTED)
    shares = [levels[-1] - levels[0]]
    if len(levels) >= 4:
        ax.hlines(rows, points[1], points[-2], color=ADJUSTED["color"], linewidth=3.5, alpha=0.6)
        shares.insert(0, levels[-2] - levels[1])
    canvas.label_rows(ax, [table.names[j] for j in shown])
    widths = " and ".join(f"{100 * share:g}%" for share in shares)
    label = f"{'median' if has_median else 'mean'} and {widths} credible interval"
    label += "s" * (len(shares) > 1)
    if len(shown) < len(table.names):
        label += f"\n({len(shown)} of {len(table.names):,} quantities)"
    canvas.label_axes(ax, label)
    return ax
