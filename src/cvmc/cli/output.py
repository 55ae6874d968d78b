"""The options that every command shares, and printing its result."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class Output:
    """Where and how the result goes.

    Parameters
    ----------
    json
        Print the result as JSON.
    report
        Also write a self-contained HTML report to this file.
    confidence_level
        The level of the intervals.
    """

    json: Annotated[bool, Parameter(negative=())] = False
    report: Path | None = None
    confidence_level: float = 0.95

    def show(self, result: Any) -> None:
        """Print anything with `to_dict(level)` and `to_text(level)`, and write its report."""
        if self.json:
            print(json.dumps(result.to_dict(self.confidence_level), allow_nan=False, indent=2))
        else:
            print(result.to_text(self.confidence_level))
        if self.report is not None:
            from cvmc.views import report

            report(result, self.report, confidence_level=self.confidence_level)


DEFAULT_OUTPUT = Output()
