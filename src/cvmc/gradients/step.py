"""The one step that runs any estimator."""

from typing import Any

from cvmc.backends import Tensor, backend_of
from cvmc.core.errors import InputError
from cvmc.gradients import jumps
from cvmc.gradients.estimators.memory import next_state
from cvmc.gradients.families import Family, Parametric
from cvmc.gradients.methods import METHODS, Method, method_for
from cvmc.gradients.problem import NoSlopeError, Options, Problem, State

# Jumps are sought at each power of two steps, and at least this often.
_SEARCH_PERIOD = 512


def first_state(family: Family, options: Options) -> State:
    state = method_for(family, options).start(family, options)
    if _seeks_jumps(family, options):
        state["jumps"] = family.backend.counter()
    return state | {"calls": family.backend.counter()} if state else state


def step(
    problem: Problem, key: Any, noise: Tensor | None, state: State, *, value_only: bool = False
) -> tuple[Tensor, State]:
    """The surrogate for the loss, in the dtype of the parameters, and the next state.

    With `value_only`, nothing is differentiated, and the surrogate's gradient must not be used.
    """
    family, options, xp = problem.family, problem.options, problem.xp
    noise = family.noise(key, problem.n) if noise is None else _checked_noise(problem, noise)
    learned = {name: array for name, array in state.items() if name not in ("calls", "jumps")}

    def run(method: Method) -> tuple[Tensor, State]:
        value, learn = method.estimate(problem, noise, learned)
        if learn is None:
            return value, learned
        # One draw at a time leaves too little to learn from to skip any.
        period = method.period if problem.n > 1 else 1
        return value, next_state(family, learned, learn, state["calls"], period)

    def by_score() -> tuple[Tensor, State]:
        return run(METHODS[options.objective]["leave-one-out"])

    def as_chosen() -> tuple[Tensor, State]:
        try:
            return run(method_for(family, options))
        except NoSlopeError:
            if options.method != "auto" or not family.has_score:
                raise
        return by_score()

    counters = {"calls": state["calls"] + 1} if state else {}
    if value_only:
        value, new = by_score()
    elif "jumps" in state:
        counters["jumps"] = _jumps_so_far(problem, key, state)
        value, new = problem.backend.cond(counters["jumps"] > 0, by_score, as_chosen)
    else:
        value, new = as_chosen()
    floats = [dtype for dtype in family.layout.dtypes if xp.isdtype(dtype, "real floating")]
    if floats:
        value = xp.astype(value, xp.result_type(*floats), copy=False)
    return -value if problem.has_entropy else value, new | counters


def _seeks_jumps(family: Family, options: Options) -> bool:
    automatic = (options.objective, options.method) == ("expectation", "auto")
    return automatic and family.has_path and family.has_score


def _jumps_so_far(problem: Problem, key: Any, state: State) -> Tensor:
    calls = state["calls"]
    due = (calls & (calls - 1) == 0) | (calls % _SEARCH_PERIOD == 0)
    return jumps.count(problem, key, due & (state["jumps"] == 0), state["jumps"])


def _checked_noise(problem: Problem, noise: Tensor) -> Tensor:
    family, xp = problem.family, problem.xp
    if not isinstance(family, Parametric):
        raise InputError(f"noise cannot be given for {family.name}, which makes its own draws.")
    if backend_of(noise) is None:
        noise = problem.backend.from_numpy(noise, family.like)
    shape = family.noise_shape(problem.n)
    expected = shape if family.layout.batched else (shape[0], shape[2])
    if tuple(noise.shape) != expected:
        raise InputError(
            f"noise has shape {tuple(noise.shape)}, where {expected} is expected: one row for each "
            "draw, with the latent arrays flattened side by side."
        )
    return xp.astype(xp.reshape(problem.backend.stop_gradient(noise), shape), family.like.dtype)
