"""The findings that an audit's numbers call for."""

from collections.abc import Iterable

import numpy as np

from cvmc.core.findings import Finding, listing
from cvmc.gradients.auditing.result import Audit


def findings_of(result: Audit) -> Iterable[Finding]:
    for i, method in enumerate(result.methods):
        if not np.isfinite(result.variance[i]).all():
            yield Finding(
                "gradient-not-finite",
                f"{method!r} gave a gradient that is not finite, so it cannot be compared. Check "
                "that the function and its slope are finite wherever the distribution can draw.",
                doubt=True,
            )
        elif not result.agrees[i].all() and np.isfinite(result.variance[0]).all():
            j = int(np.argmin(result.agrees[i]))
            yield Finding(
                "gradients-disagree",
                f"The mean of {method!r} differs from that of {result.reference!r} in "
                f"{listing(result.groups, np.flatnonzero(~result.agrees[i]))}, by "
                f"{result.bias[i, j]:.2g} where the gradient's norm is "
                f"{result.gradient_norm[j]:.2g}, so one of them is biased and no gain is given. "
                "The usual causes are a jump in the function, which biases every pathwise method; "
                "a variable left out of factors; rows that are not independent; or a coefficient "
                "fitted on the draws that it adjusts.",
                doubt=True,
            )
