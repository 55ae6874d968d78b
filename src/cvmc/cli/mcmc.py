"""`cvmc mcmc`: the posterior table from CmdStan's files."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from cvmc.cli.output import DEFAULT_OUTPUT, Output, require_not_input
from cvmc.core.result import finish
from cvmc.mcmc import Polynomial, summary

_Several = Parameter(consume_multiple=True, negative=())


def run(
    *samples: Annotated[Path, Parameter(required=True)],
    diagnostics: Annotated[list[Path] | None, _Several] = None,
    var_names: Annotated[list[str] | None, _Several] = None,
    quantiles: Annotated[tuple[float, ...], _Several] = (0.05, 0.5, 0.95),
    model: Path | None = None,
    data: Path | None = None,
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
    quantiles
        The levels of the quantiles, each between 0 and 1.
    model
        The compiled model, for a run without diagnostic files. It is run to compute the gradients.
    data
        The model's data. By default, the file that the sample files name.
    order
        Use zero-variance polynomials of this order, which are quicker and usually less accurate.
    """
    require_not_input(output.report, [*samples, *(diagnostics or ()), *filter(None, (model, data))])
    method: Literal["auto"] | Polynomial = "auto" if order is None else Polynomial(order)
    table = summary(
        samples,
        model=model,
        var_names=var_names,
        quantiles=quantiles,
        diagnostics=diagnostics,
        data=data,
        method=method,
    )
    named = finish(table.estimate.draft.noting(file=[str(path) for path in samples]))
    output.show(replace(table, estimate=named))
