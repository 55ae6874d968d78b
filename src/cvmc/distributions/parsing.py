"""A SciPy distribution from text such as ``lognorm(0.2, scale=100)``. The text is never run."""

import ast

from cvmc.core.errors import InputError
from cvmc.distributions.from_scipy import law_of

_MOST_CHARACTERS = 500


def distribution_from(text: str) -> object:
    """The frozen distribution. Its parameters must be plain numbers, by position or by name."""
    from scipy import stats

    usage = "Give SciPy's name and parameters, as in uniform(0.05, 0.1) or lognorm(0.2, scale=100)."
    try:
        call = ast.parse(text[:_MOST_CHARACTERS].strip().replace("−", "-"), mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError
        numbers = [_number(node) for node in call.args]
        named = {str(each.arg): _number(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        raise InputError(f"{text!r:.80} is not a distribution. {usage}") from None
    name = call.func.id
    family = getattr(stats, "norm" if name == "normal" else name, None)
    if not isinstance(family, stats.rv_continuous | stats.rv_discrete):
        raise InputError(f"scipy.stats has no univariate distribution {name!r}. {usage}")
    try:
        frozen = family(*numbers, **named)
        law_of(frozen)
    except (TypeError, InputError):
        scale = ", scale" * isinstance(family, stats.rv_continuous)
        parameters = f"{family.shapes}, loc{scale}" if family.shapes else f"loc{scale}"
        raise InputError(
            f"{text!r:.80} has invalid parameters. They are {name}({parameters}); see SciPy's "
            "manual for their ranges."
        ) from None
    return frozen


def _number(node: ast.expr) -> float:
    number = ast.literal_eval(node)
    if type(number) not in (int, float):
        raise ValueError
    return float(number)
