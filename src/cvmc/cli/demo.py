"""`cvmc demo`: worked examples with exact answers."""

import sys
from pathlib import Path
from typing import Literal

from cvmc.cli.demo_softplus import softplus
from cvmc.cli.demo_square import uniform_square
from cvmc.cli.output import DEFAULT_OUTPUT, Output, require_writable
from cvmc.core.errors import InputError
from cvmc.core.extras import require
from cvmc.core.rng import seed_of
from cvmc.core.text import printable
from cvmc.files import FIGURE, replacing
from cvmc.views.figures import as_png

_DEMOS = {"softplus": softplus, "uniform-square": uniform_square}


def run(
    name: Literal["softplus", "uniform-square"],
    /,
    *,
    figure: Path | None = None,
    seed: int = 0,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Run a worked example, beside its exact answer.

    Parameters
    ----------
    name
        softplus shows why controls work; uniform-square shows how they go wrong.
    figure
        The PNG file for the two panels. Without this, --json or --report, it is cvmc-NAME.png.
    seed
        The seed of the random draws.
    """
    if figure is not None:
        require("matplotlib", "plot")
        if figure.suffix.lower() != ".png" or output.writes_to(figure):
            raise InputError(f"--figure is {figure}. Give a file of its own, ending in .png.")
        require_writable(figure, FIGURE)
    demo = _DEMOS[name](seed_of(seed))
    output.show(demo)
    if figure is None and (output.json or output.report):
        return
    path = figure or Path(f"cvmc-{name}.png")
    try:
        with replacing(path, FIGURE) as file:
            file.write(as_png(demo.pictures))
    except (InputError, ModuleNotFoundError, OSError) as error:
        if figure is not None:
            raise
        print(printable(f"cvmc: the panels were not drawn. {error}"), file=sys.stderr)
    else:
        if not output.json:
            print(f"\nThe panels are in {printable(str(path))}.")
