"""`python -m benchmarks.calibration [AREA...]`: how often nominal 95% intervals hold the truth."""

import pkgutil
import sys
import warnings
import zlib
from importlib import import_module
from pathlib import Path

import numpy as np

import cvmc


def study(case):
    """The share of intervals that cover, of runs that warn, and of intervals that do either."""
    covered, warned = [], []
    for repeat in range(case.repeats):
        rng = np.random.default_rng([zlib.crc32(case.problem.encode()), repeat])
        try:
            result = case.run(rng)
        except cvmc.InputError:  # a refusal is a miss that says so
            covered.append(0.0)
            warned.append(True)
            continue
        low, high = result.confidence_interval()
        covered.append(np.mean((low <= case.truth) & (case.truth <= high)))
        warned.append(any(finding.doubt for finding in result.findings))
    return np.mean(covered), np.mean(warned), np.mean(np.maximum(covered, warned))


def main(areas):
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    print("| Estimator | Problem | Repeats | Covered | Warned | Covered or warned |")
    print("|---" * 6 + "|")
    for area in areas or [module.name for module in modules if module.name[0] != "_"]:
        for case in import_module(f"benchmarks.calibration.{area}").CASES:
            shares = " | ".join(f"{100 * share:.1f}" for share in study(case))
            print(
                f"| {case.estimator} | {case.problem} | {case.repeats:,} | {shares} |", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:])
