"""Stein controls beside the R package ZVCV, found through CVMC_RSCRIPT or Rscript on the path.

There are as many targets as coordinates. Our times include input checks and error bars, and ZVCV's
are taken inside R, after it has loaded the data. Each side has one core and one BLAS thread.
Both run at least three times: R's first call spends as long again growing its heap.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import Row, best_times, peak_megabytes
from benchmarks.studies.densities import log_gamma
from cvmc import mcmc

RSCRIPT = os.environ.get("CVMC_RSCRIPT") or shutil.which("Rscript")
TIMER = """
if (!suppressMessages(require(ZVCV))) quit(status = 0)
table <- matrix(readBin("{path}", "double", {size}), ncol = {d}, byrow = TRUE)
x <- table[1:{n}, ]; s <- table[{n} + 1:{n}, ]
best <- Inf; spent <- 0; rounds <- 0
while (spent < 1 || rounds < 3) {{
  start <- Sys.time(); {call}; took <- as.numeric(Sys.time() - start, units = "secs")
  best <- min(best, took); spent <- spent + took; rounds <- rounds + 1
}}
cat(best)
"""
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
ORDER_2 = "zvcv(x, x, s, options = list(polyorder = 2, regul_reg = FALSE))"
SECF = 'SECF(x, x, s, polyorder = 1, steinOrder = 1, kernel_function = "gaussian", sigma = 3)'
SEMI_EXACT = mcmc.ControlFunctional(length_scale=3.0, polynomial_order=1)
WORK = [
    ("order 2", 200, 3, mcmc.Polynomial(2), ORDER_2, None),
    ("order 2", 4_000, 11, mcmc.Polynomial(2), ORDER_2, 5),
    ("order 2", 4_000, 28, mcmc.Polynomial(2), ORDER_2, 5),
    ("order 2", 100_000, 10, mcmc.Polynomial(2), ORDER_2, 20),
    ("semi-exact functional", 400, 10, SEMI_EXACT, SECF, 2),
    ("semi-exact functional", 4_000, 10, SEMI_EXACT, SECF, 3),
    ("semi-exact functional, low rank", 100_000, 10, SEMI_EXACT, None, None),
    ("each default", 200, 3, "auto", "zvcv(x, x, s)", 2),
    ("each default", 4_000, 10, "auto", "zvcv(x, x, s)", 2),
    ("each default", 20_000, 10, "auto", "zvcv(x, x, s)", 2),
    ("default", 4_000, 1_000, "auto", None, None),
]


def zvcv_seconds(call, draws, scores):
    """ZVCV's best time, or None where R or the package is missing."""
    if RSCRIPT is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path, (n, d) = Path(folder, "table"), draws.shape
        np.r_[draws, scores].tofile(path)
        script = TIMER.format(path=path.as_posix(), size=2 * n * d, n=n, d=d, call=call)
        run = subprocess.run(
            [RSCRIPT, "-"],
            input=script,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            env=os.environ | ONE_THREAD,
        )
    return float(run.stdout.split()[-1]) if run.stdout else None


@contextmanager
def one_core():
    """Limit BLAS and, where the system allows it, the cores that cvmc spreads its work over."""
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded before it can be limited)

    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))
        if hasattr(os, "sched_setaffinity"):
            cores = os.sched_getaffinity(0)
            stack.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, {min(cores)})
        yield


def rows():
    for label, n, d, method, call, target in WORK:
        density = log_gamma(d)
        draws = density.sample(np.random.default_rng(1), n)
        scores = density.score(draws)

        def ours(draws=draws, scores=scores, method=method):
            return mcmc.estimate(draws, draws, scores, support="real", method=method)

        with one_core():
            seconds = best_times(ours, rounds=3 if call else 1)[0]
        theirs = call and zvcv_seconds(call, draws, scores)
        peer = "ZVCV" if call else "none at this size"
        work = f"{label}, {n:,} x {d:,}"
        yield Row(work, seconds, peer, theirs, target, peak_megabytes=peak_megabytes(ours))
