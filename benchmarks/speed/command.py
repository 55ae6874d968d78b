"""The command from a cold start, beside a script that uses pandas and statsmodels."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import Row, best_times

CVMC = str(Path(sys.executable).with_name("cvmc"))
EXAMPLES = Path(__file__).parents[2] / "examples"
PEER = "pandas + statsmodels"
SCRIPT = """
import sys, pandas, statsmodels.api as sm
frame = pandas.{read}
print(sm.OLS(frame["y"], sm.add_constant(frame.filter(like="g_"))).fit().conf_int().iloc[0])
"""
ROLES = ["--target", "y", "--control", "g_*=0"]
# The child's own peak: the figure that wait4 gives starts from this process's.
MEASURED = """
import sys, cvmc.cli
status = cvmc.cli.main(sys.argv[1:])
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
sys.exit(status)
"""


def output_of(*command, stdin=None):
    return subprocess.run(command, stdin=stdin, check=True, stdout=subprocess.PIPE).stdout


def peak_of(*arguments, stdin=None):
    if sys.platform != "linux":
        return None
    return int(output_of(sys.executable, "-c", MEASURED, *arguments, stdin=stdin).split()[-1]) / 1e3


def draws(rows, controls):
    g = np.random.default_rng(rows).standard_normal((rows, controls))
    columns = {f"g_{j}": g[:, j] for j in range(controls)}
    return pl.DataFrame({"y": np.sin(g.sum(axis=1) / controls), **columns})


def against_script(work, path, read, target=2.0):
    arguments = ["estimate", path, *ROLES]
    script = [sys.executable, "-c", SCRIPT.format(read=read), path]
    calls = partial(output_of, CVMC, *arguments), partial(output_of, *script)
    ours, theirs = best_times(*calls, rounds=2)
    work = f"cvmc estimate, {work}, {path.stat().st_size / 1e6:,.3g} MB"
    return Row(work, ours, PEER, theirs, target, peak_megabytes=peak_of(*arguments))


def memory_at_ten_times(path):
    """The same rows come ten times down a pipe, so no 5 GB file is needed."""
    with subprocess.Popen(["cat", *[path] * 10], stdout=subprocess.PIPE) as cat:
        peak = peak_of("estimate", "-", *ROLES, stdin=cat.stdout)
    work, once = "cvmc estimate, ten times those rows", peak_of("estimate", path, *ROLES)
    return Row(work, peak, "once", once, target=None, unit="MB")


def tables(folder):
    path, csv = folder / "draws", "read_csv(sys.argv[1])"
    draws(1_000, 2).write_csv(path)
    yield against_script("1,000 x 2 CSV", path, csv)
    draws(2_340_000, 10).write_csv(path)
    yield against_script("2,340,000 x 10 CSV", path, csv, target=3)
    if sys.platform == "linux":
        yield memory_at_ten_times(path)
    draws(20_000, 300).write_csv(path)
    yield against_script("20,000 x 300 CSV", path, csv)
    draws(1_000_000, 3).write_csv(path, separator=";", decimal_comma=True)
    read = "read_csv(sys.argv[1], sep=';', decimal=',')"
    yield against_script("1,000,000 x 3 with decimal commas", path, read)
    draws(5_000_000, 10).write_parquet(path)
    yield against_script("5,000,000 x 10 Parquet", path, "read_parquet(sys.argv[1])")
    draws(50_000, 5).write_excel(path := folder / "draws.xlsx")
    read = "read_excel(sys.argv[1], engine='calamine')"
    yield against_script("50,000 x 5 Excel", path, read)


def rows():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        yield from tables(Path(folder))
    option = "--spot 100 --strike 100 --rate 0.05 --volatility 0.2 --maturity 1 --fixings 12"
    for arguments in (["price", *option.split()], ["mcmc", EXAMPLES / "cmdstan"]):
        (seconds,) = best_times(partial(output_of, CVMC, *arguments))
        work, peak = f"cvmc {arguments[0]}, the manual's example", peak_of(*arguments)
        yield Row(work, seconds, "one second", 1.0, target=1, peak_megabytes=peak)
