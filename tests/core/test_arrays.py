"""Arrays of other libraries give NumPy's result, and those on a device stay there."""

import numpy as np
import pytest

import cvmc
from cvmc.core import devices
from cvmc.core.inputs import columns
from cvmc.core.sums import kernel
from tests import problems


def assert_same(result, expected):
    np.testing.assert_allclose(result.value, expected.value, rtol=1e-9)
    np.testing.assert_allclose(result.confidence_interval(), expected.confidence_interval(), 1e-8)


@pytest.fixture(params=["array_api_strict", "torch", "jax.numpy"])
def on_device(request, monkeypatch):
    """Converts NumPy arrays to a library's own, which are then treated as if on a device."""
    library = pytest.importorskip(request.param)
    monkeypatch.setattr(columns, "is_on_device", devices.is_foreign)
    return lambda array: library.asarray(np.float32(array))


@pytest.mark.parametrize("case", ["plain", "weights", "groups", "ill-conditioned", "few rows"])
def test_device_arrays_give_numpys_result(rng, on_device, case):
    n = 300 if case == "few rows" else 70_001
    y, x, means = problems.linear(rng, n)
    if case == "ill-conditioned":
        x, means = np.c_[x + 1e3, x[:, 0] + 1e3], np.append(means, 2) + 1e3
    options = {"weights": {"weights": rng.random(n)}, "groups": {"groups": np.arange(n) % 3}}
    options = options.get(case, {})
    expected = cvmc.estimate(np.float32(y), np.float32(x), means, **options)
    assert_same(cvmc.estimate(on_device(y), on_device(x), means, **options), expected)
    assert_same(cvmc.estimate(np.float32(y), on_device(x), means, **options), expected)


def test_only_sums_and_a_small_sample_leave_the_device(rng, on_device, monkeypatch):
    moved = []

    def counted(array):
        moved.append(np.prod(array.shape))
        return devices.to_host(array)

    y, x, means = problems.linear(rng, 1 << 19)
    expected = cvmc.estimate(np.float32(y), np.float32(x), means)
    for module in (columns, kernel):
        monkeypatch.setattr(module, "to_host", counted)
    accumulator = cvmc.Accumulator(means)
    for half in np.split(np.c_[y, x], 2):
        accumulator.update(on_device(half[:, :2]), on_device(half[:, 2:]))
    assert_same(accumulator.estimate(), expected)
    assert_same(cvmc.estimate(on_device(y), on_device(x), means), expected)
    assert sum(moved) < (x.size + y.size) / 50


def test_a_nan_on_a_device_is_found(rng, on_device):
    y = rng.random(100_000)
    y[70_000] = np.nan
    with pytest.raises(cvmc.InputError, match="row 70000"):
        cvmc.estimate(on_device(y))


def test_tensors_that_require_a_gradient(rng):
    torch = pytest.importorskip("torch")
    y, x, means = problems.linear(rng, 500)
    weights = rng.random(500)
    given = [torch.tensor(array, requires_grad=True) for array in (y, x, means, weights)]
    expected = cvmc.estimate(y, x, means, weights=weights)
    assert_same(cvmc.estimate(*given[:3], weights=given[3]), expected)
    named = {"a": given[0][:, 0], "b": given[0][:, 1]}
    assert_same(cvmc.Accumulator(given[2]).update(named, given[1], given[3]).estimate(), expected)


@pytest.mark.parametrize("name", ["torch", "jax.numpy"])
def test_bfloat16(rng, name):
    library = pytest.importorskip(name)
    z = rng.standard_normal(2_000)
    y, x = (library.asarray(a, dtype=library.bfloat16) for a in (np.exp(z / 2), np.c_[z, 3 * z]))
    result = cvmc.estimate(y, x, 0)
    assert result.value == pytest.approx(cvmc.estimate(np.exp(z / 2), z, 0).value, abs=1e-3)
    assert [control.used for control in result.controls] == [True, False]


def test_apply_allows_for_a_function_in_single_precision(rng):
    z = rng.standard_normal(500_000)
    result = cvmc.estimate(np.exp(z / 10) + 100, np.c_[z, z * z], [0, 1])
    exact, rounded = result.apply(np.log), result.apply(lambda m: np.log(np.float32(m)))
    low, high = rounded.confidence_interval()
    assert low < exact.value < high < low + 1e-5
    assert rounded.plain.standard_error == pytest.approx(exact.plain.standard_error, rel=1e-3)
