"""`cvmc mcmc`: posterior means and standard deviations from CmdStan's files."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from cvmc.cli.output import DEFAULT_OUTPUT, Output, require_not_input
from cvmc.mcmc import Polynomial, summary

_Several = Parameter(consume_multiple=True, negative=())


def run(
    *samples: Annotated[Path, Parameter(required=True)],
    diagnostics: Annotated[list[Path] | None, _Several] = None,
    var_names: Annotated[list[str] | None, _Several] = None,
    order: int | None = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Summarise a CmdStan run, with Stein controls from its gradients.

    Parameters
    ----------
    samples
        The sample file of each chain, or their folder.
    diagnostics
        The diagnostic file of each chain, in any order. By default, those that the sample files
        name are read from beside them.
    var_names
        The variables to show, such as theta or theta[0]. A leading ~ leaves one out.
    order
        Use zero-variance polynomials of this order, which are quicker and usually less accurate.
    """
    require_not_input(output.report, [*samples, *(diagnostics or ())])
    method: Literal["auto"] | Polynomial = "auto" if order is None else Polynomial(order)
    output.show(summary(samples, diagnostics=diagnostics, var_names=var_names, method=method))
