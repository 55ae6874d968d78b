"""The estimator's two front doors: all the rows at once, or a chunk at a time."""

import copy
import threading
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from cvmc.core.errors import InputError
from cvmc.core.estimation import Evidence, estimate_from
from cvmc.core.findings import listing, warn_of
from cvmc.core.inputs.declared import DeclaredMeans, declare_coefficients, declare_means
from cvmc.core.inputs.options import ErrorName, FitName, Options, RowOrder, require_affordable
from cvmc.core.inputs.rows import Rows, read_rows
from cvmc.core.moments.batches import Batches
from cvmc.core.moments.layout import Consecutive, Dealt, count_groups, layout_for
from cvmc.core.moments.products import TILE_SIZE
from cvmc.core.moments.sample import sample_of
from cvmc.core.moments.shape import Shape, shape_of
from cvmc.core.moments.stream import Recipe, Stream, WeightSums
from cvmc.core.moments.summary import summarise_rows, summarise_tally
from cvmc.core.result import Estimate
from cvmc.core.threads import serial_blas

# From this many columns, the fit's solves gain from BLAS's own threads.
_THREADED_SOLVES = 256


def estimate(
    values: Any,
    controls: Any = None,
    means: Any = None,
    *,
    fit: FitName = "auto",
    coefficients: Any = None,
    weights: Any = None,
    log_weights: Any = None,
    groups: Any = None,
    row_order: RowOrder = "serial",
    error: ErrorName = "jackknife",
    check_means: bool = True,
) -> Estimate:
    """Estimate the mean of `values`, less the noise that controls of known mean can predict.

    The estimate is the regression of the values on the controls, read off at the known means. For
    rows that do not fit in memory use `Accumulator`; to draw until an accuracy is met, use
    `simulate`.

    Parameters
    ----------
    values : (n,) or (n, m) array, series or dataframe
        One row a draw, and one column a target.
    controls : (n,) or (n, k) array, series or dataframe, optional
    means : float, sequence, mapping or Mean
        The controls' true means, matched by name where both have names.
    fit : {"auto", "ols", "ridge", "unbiased", "long-run"}
        ``"auto"`` is least squares where that clearly helps, scaled down where it does not, and
        ridge when there are nearly as many controls as rows. ``"unbiased"`` adjusts each block of
        rows with coefficients fitted on the others. ``"long-run"`` minimises the variance of the
        mean of correlated rows, such as a Markov chain's.
    coefficients : float, sequence, mapping or Estimate, optional
        Fixed coefficients, or the result of a pilot run on other draws.
    weights : (n,) array, optional
        Importance weights of any scale. The means must hold under the weighted distribution.
    log_weights : (n,) array, optional
        Their logarithms instead, up to a constant. They cannot overflow.
    groups : (n,) labels, optional
        The independent unit of each row: an antithetic pair, a replicate, a donor.
    row_order : {"serial", "arbitrary"}
        ``"serial"`` allows for correlation between neighbouring rows. ``"arbitrary"`` declares the
        rows independent, so they may have been sorted.
    error : {"jackknife", "textbook"}
        ``"textbook"`` is the residual mean square over n. It is for comparison with other tools:
        its intervals are often too narrow.
    check_means : bool
        Whether to test the declared means against the sample.

    Returns
    -------
    Estimate

    Raises
    ------
    ControlMeanError
        If the sample contradicts a declared mean beyond reasonable doubt.
    InputError
        For NaN, text, mismatched lengths and other input that has no right answer.

    Examples
    --------
    >>> import cvmc
    >>> u = np.random.default_rng(1).random(10_000)
    >>> result = cvmc.estimate(u**2, u, 0.5)
    >>> round(result.value, 2), round(result.variance_reduction_factor)
    (0.33, 16)
    """
    options = Options(fit, coefficients, row_order, error, check_means)
    rows = read_rows(values, controls, weights, groups, log_weights=log_weights)
    result = estimate_rows(rows, means, options)
    warn_of(result.findings)
    return result


def estimate_rows(rows: Rows, means: Any, options: Options) -> Estimate:
    """`estimate` for rows that are already read, with findings recorded but not warned of."""
    _require_rows(rows.n)
    require_affordable(rows.n, rows.controls.width)
    schema = Schema.of(rows, means, options)
    # Once woken by a solve, BLAS's threads spin on the cores that a long pass needs.
    is_pass_heavy = rows.n * rows.width >= TILE_SIZE and rows.width < _THREADED_SOLVES
    with serial_blas() if is_pass_heavy else nullcontext():
        return estimate_from(schema.evidence_in(rows, rows.precision), schema.declared, options)


@dataclass(frozen=True)
class Schema:
    """What the first rows fix for all that follow."""

    names: tuple[str, ...]
    is_scalar: bool
    has_weights: bool
    has_groups: bool
    declared: DeclaredMeans
    recipe: Recipe

    @classmethod
    def of(cls, rows: Rows, means: Any, options: Options) -> "Schema":
        declared, has_groups = declare_means(means, rows.controls), rows.labels is not None
        if options.coefficients is not None:
            declare_coefficients(options.coefficients, declared.names, rows.values.names)
        layout = layout_for(options.row_order, has_groups)
        recipe = Recipe(
            layout,
            declared.values if options.check_means and declared.names else None,
            keeps_batches=isinstance(layout, Consecutive) and options.fit == "long-run",
        )
        has_weights = rows.weights is not None
        return cls(
            rows.values.names, rows.values.is_vector, has_weights, has_groups, declared, recipe
        )

    def require_same_extras(self, has_weights: bool, has_groups: bool) -> None:
        for name, had, has in (
            ("weights", self.has_weights, has_weights),
            ("groups", self.has_groups, has_groups),
        ):
            if had != has:
                raise InputError(
                    f"Some rows have {name} and others do not. Give them for all or none."
                )

    def evidence_in(self, rows: Rows, precision: Any) -> Evidence:
        effective_rows = WeightSums.of(rows).effective_rows
        # With every label at hand, the layout need not count the groups.
        layout = self.recipe.layout if rows.labels is None else Dealt()
        return Evidence(
            summarise_rows(rows, layout, precision, effective_rows),
            self.names,
            self.is_scalar,
            rows.n,
            None if rows.labels is None else count_groups(rows.labels),
            sample_of(rows),
            lambda columns: shape_of(rows, self.declared.values, columns),
            Batches.starting_at(rows).extended(rows) if self.recipe.keeps_batches else None,
        )

    def evidence_of(self, stream: Stream) -> Evidence:
        if stream.folded is None and stream.queue is not None:
            return self.evidence_in(stream.queue, stream.precision)
        folded = stream.drained().folded
        assert folded is not None
        layout = folded.tally.layout

        def shape(columns: Any) -> Shape:
            assert folded.shape is not None
            return folded.shape.select(columns)

        return Evidence(
            summarise_tally(folded.tally, folded.weights.effective_rows),
            self.names,
            self.is_scalar,
            stream.n,
            layout.groups if self.has_groups and isinstance(layout, Dealt) else None,
            folded.sample,
            shape,
            folded.batches,
        )


class Accumulator:
    """`estimate` in one pass and constant memory, for rows in chunks or on many workers.

    It takes `estimate`'s options. Any chunking of the same rows gives the same value and standard
    error. Accumulators can be pickled, and ``a + b`` holds the rows of `a` followed by those of
    `b`. A group label means the same group in every chunk and every accumulator. Several
    threads may update one accumulator.

    Examples
    --------
    >>> import cvmc
    >>> rng = np.random.default_rng(1)
    >>> accumulator = cvmc.Accumulator(0.5)
    >>> for _ in range(10):
    ...     u = rng.random(1000)
    ...     _ = accumulator.update(u**2, u)
    >>> result = accumulator.estimate()
    >>> result.n, round(result.value, 2)
    (10000, 0.33)
    """

    def __init__(
        self,
        means: Any = None,
        *,
        fit: FitName = "auto",
        coefficients: Any = None,
        row_order: RowOrder = "serial",
        error: ErrorName = "jackknife",
        check_means: bool = True,
    ) -> None:
        self.means = copy.deepcopy(means)
        self.options = Options(fit, copy.deepcopy(coefficients), row_order, error, check_means)
        self.state: tuple[Schema, Stream] | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: entry for name, entry in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def n(self) -> int:
        """The rows so far."""
        return 0 if self.state is None else self.state[1].n

    def update(
        self,
        values: Any,
        controls: Any = None,
        weights: Any = None,
        groups: Any = None,
        *,
        log_weights: Any = None,
    ) -> Self:
        """Add rows, and return this accumulator. If the rows are refused, nothing is added.

        Weights must be on one scale in every chunk. `log_weights` can be, however large they are.
        """
        return self.add(
            read_rows(values, controls, weights, groups, self.n, log_weights=log_weights)
        )

    def add(self, rows: Rows) -> Self:
        """`update`, for rows that are already read."""
        if rows.n:
            with self._lock:
                self.state = self._extended(rows)
        return self

    def _extended(self, rows: Rows) -> tuple[Schema, Stream]:
        require_affordable(self.n + rows.n, rows.controls.width)
        if self.state is None:
            schema = Schema.of(rows, self.means, self.options)
            stream = Stream(schema.recipe, rows.precision)
        else:
            schema, stream = self.state
            schema.require_same_extras(rows.weights is not None, rows.labels is not None)
            rows = replace(
                rows,
                values=rows.values.ordered_as(schema.names),
                controls=rows.controls.ordered_as(schema.declared.names),
            )
        return schema, stream.extended(rows, rows.precision)

    def estimate(self, *, warn: bool = True) -> Estimate:
        """The estimate from the rows so far. With ``warn=False``, findings are only recorded."""
        _require_rows(self.n)
        assert self.state is not None
        schema, stream = self.state
        result = estimate_from(schema.evidence_of(stream), schema.declared, self.options)
        if warn:
            warn_of(result.findings)
        return result

    def __add__(self, other: "Accumulator") -> "Accumulator":
        if not isinstance(other, Accumulator):
            return NotImplemented
        if self.state is None or other.state is None:
            return copy.copy(self if other.state is None else other)
        schema = self.state[0]
        schema.require_same_extras(other.state[0].has_weights, other.state[0].has_groups)
        ours, theirs = self._settings(), other._settings()
        differing = [name for name in ours if not np.array_equal(ours[name], theirs[name])]
        if differing:
            raise InputError(
                f"These accumulators differ in {listing(differing)}. Merge only those with the "
                "same columns, in the same order, and the same means and options."
            )
        require_affordable(self.n + other.n, len(schema.declared.names))
        merged = copy.copy(self)
        merged.state = schema, self.state[1] + other.state[1]
        return merged

    def __radd__(self, other: int) -> "Accumulator":
        """So that the built-in `sum` works."""
        return copy.copy(self) if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"<Accumulator of {self.n:,} rows>"

    def _settings(self) -> dict[str, Any]:
        assert self.state is not None
        schema, fixed = self.state[0], self.options.coefficients
        declared = schema.declared
        if fixed is not None:
            fixed = declare_coefficients(fixed, declared.names, schema.names)
        return {
            **vars(self.options),
            "coefficients": fixed,
            "values": schema.names,
            "controls": declared.names,
            "means": declared.values,
            "the means' errors": declared.noise,
        }


def _require_rows(n: int) -> None:
    if n < 2:
        found = "is empty" if n == 0 else "has one row"
        raise InputError(f"values {found}. An estimate with an error needs at least two rows.")
