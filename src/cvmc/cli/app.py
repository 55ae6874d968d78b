"""The commands, and how each kind of failure ends."""

import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from cvmc._version import __version__
from cvmc.core.errors import EstimateWarning, InputError
from cvmc.core.text import printable

app = App(
    name="cvmc",
    help="Control variates: the same Monte Carlo accuracy from far fewer draws.",
    version=__version__,
    result_action="return_value",
)
for _name in ("estimate", "mcmc", "survey", "price", "demo"):
    app.command(f"cvmc.cli.{_name}:run", name=_name)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EstimateWarning)  # the findings are printed
            app(arguments, exit_on_error=False, print_error=False)
    except (InputError, CycloptsError, OSError) as error:
        print(f"cvmc: {printable(str(error))}", file=sys.stderr)
        return 2
    return 0
