"""Every fit gives one answer however the same information is presented."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import cvmc
from tests import problems

FITS = ["auto", "ols", "ridge", "unbiased", "long-run"]
every_fit = pytest.mark.parametrize("fit", FITS)
every_size = pytest.mark.parametrize(("n", "controls"), [(200, 3), (400, 30), (60_000, 4)])


def assert_same(result, expected, within=1e-6, shift=0.0, scale=1.0):
    """Values and errors agree to this share of the standard error."""
    allowed = within * expected.standard_error
    assert np.all(np.abs((result.value - shift) / scale - expected.value) <= allowed)
    assert np.all(np.abs(result.standard_error / abs(scale) - expected.standard_error) <= allowed)


@every_fit
@every_size
def test_offset(rng, fit, n, controls):
    y, x, means = problems.linear(rng, n, controls)
    moved = cvmc.estimate(y + 1e9, x + 1e9, means + 1e9, fit=fit)
    expected = cvmc.estimate(y, x, means, fit=fit)
    within = 20 * np.spacing(1e9) / expected.standard_error
    assert_same(moved, expected, within, shift=1e9)


@every_fit
@every_size
@pytest.mark.parametrize("scale", [1e150, -1e-150])
def test_scale(rng, fit, n, controls, scale):
    y, x, means = problems.linear(rng, n, controls)
    scales = np.resize([scale, 1, 1 / scale], controls)
    scaled = cvmc.estimate(y * scale, x * scales, means * scales, fit=fit)
    expected = cvmc.estimate(y, x, means, fit=fit)
    assert_same(scaled, expected, scale=scale)
    np.testing.assert_allclose(scaled.variance_reduction_factor, expected.variance_reduction_factor)


@every_fit
@every_size
def test_dtype_layout_and_column_order(rng, fit, n, controls):
    y, x, means = problems.linear(rng, n, controls)
    expected = cvmc.estimate(y, x, means, fit=fit)
    assert_same(cvmc.estimate(np.float32(y), np.float32(x), means, fit=fit), expected, 1e-3)
    assert_same(cvmc.estimate(np.asfortranarray(y), np.asfortranarray(x), means, fit=fit), expected)
    assert_same(cvmc.estimate(y, x[:, ::-1], means, fit=fit), expected)


@pytest.mark.parametrize("fit", ["auto", "ols", "ridge", "unbiased"])
@every_size
def test_redundant_controls(rng, fit, n, controls):
    y, x, means = problems.linear(rng, n, controls)
    padded = np.c_[x, x[:, 0], x[:, 1] - 3 * x[:, 2], np.full(n, 7)]
    result = cvmc.estimate(y, padded, [*means, 2, -4, 7], fit=fit)
    assert_same(result, cvmc.estimate(y, x, means, fit=fit))
    assert {finding.code for finding in result.findings} >= {
        "redundant-control",
        "constant-control",
    }


@every_size
@pytest.mark.parametrize("closeness", [1e-5, 1e-8, 1e-10])
def test_nearly_collinear_controls_keep_their_information(rng, n, controls, closeness):
    y, x, means = problems.linear(rng, n, controls)
    x -= means
    close = np.c_[x[:, :1], x[:, :1] + closeness * x[:, 1:]]
    assert_same(cvmc.estimate(y, close, 0), cvmc.estimate(y, x, 0), 1e-13 / closeness * n**0.5)


@st.composite
def chunked_problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, controls = draw(st.sampled_from([(20, 1), (700, 2), (900, 30), (5_000, 3), (40, 60)]))
    y, x, means = problems.linear(rng, n, controls)
    offset = draw(st.sampled_from([0, 1e5]))
    rows = {"values": y + offset, "controls": x + offset}
    if draw(st.booleans()):
        rows["weights"] = rng.exponential(size=n)
    if draw(st.booleans()):
        rows["groups"] = rng.integers(draw(st.sampled_from([30, 1_000])), size=n)
    options = {
        "means": means + offset,
        "fit": draw(st.sampled_from(FITS if n > 2 * controls else ["auto", "ridge"])),
        "row_order": draw(st.sampled_from(["serial", "arbitrary"])),
        "check_means": False,
    }
    edges = [0, *sorted(draw(st.lists(st.integers(0, n), max_size=6))), n]
    chunks = [{k: v[a:b] for k, v in rows.items()} for a, b in itertools.pairwise(edges)]
    return rows, chunks, options


@settings(max_examples=150)
@given(chunked_problems())
def test_any_chunking_gives_the_same_answer(problem):
    rows, chunks, options = problem
    accumulator = cvmc.Accumulator(**options)
    for chunk in chunks:
        accumulator = pickle.loads(pickle.dumps(accumulator.update(**chunk)))
    result, expected = accumulator.estimate(), cvmc.estimate(**rows, **options)
    assert_same(result, expected, 1e-5)
    assert (result.n, result.n_groups) == (expected.n, expected.n_groups)


@settings(max_examples=100)
@given(chunked_problems())
def test_merging_keeps_the_value(problem):
    rows, chunks, options = problem
    if options["fit"] in ("unbiased", "long-run"):  # their value depends on the blocks
        options["fit"] = "auto"
    merged = sum(cvmc.Accumulator(**options).update(**chunk) for chunk in chunks).estimate()
    expected = cvmc.estimate(**rows, **options)
    np.testing.assert_allclose(merged.plain.value, expected.plain.value, rtol=1e-12)
    if merged.fit == expected.fit == "ols":
        assert np.all(np.abs(merged.value - expected.value) < 1e-5 * expected.standard_error)


def test_an_accumulator_does_not_grow(rng):
    accumulator, sizes = cvmc.Accumulator([0.5, 2.25]), []
    for _ in range(64):
        accumulator.update(*problems.softplus(rng, 4_096)[:2])
        sizes.append(len(pickle.dumps(accumulator)))
    assert max(sizes[32:]) < 1.01 * max(sizes[:8])


def test_inputs_are_neither_changed_nor_kept(rng):
    y, x, means = problems.linear(rng, 100)
    weights = rng.random(100)
    for array in (y, x, weights):
        array.flags.writeable = False
    expected = cvmc.estimate(y, x, means, weights=weights)
    buffers = y.copy(), x.copy(), weights.copy()
    accumulator = cvmc.Accumulator(means).update(*buffers)
    for buffer in buffers:
        buffer[:] = np.nan
    assert_same(accumulator.estimate(), expected)


def test_threads_give_the_serial_answers_and_leave_blas_alone(rng):
    inputs = [problems.linear(rng, 300_000) for _ in range(6)]
    with threadpool_limits(2):
        before = threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(lambda given: cvmc.estimate(*given), inputs))
        assert threadpool_info() == before
    for result, problem in zip(together, inputs):
        assert_same(result, cvmc.estimate(*problem), 1e-9)
