import numpy as np
import pytest
from scipy import stats

import cvmc
from cvmc import points
from cvmc.points.sobol import ScrambledSobol, span, words_at
from tests.assertions import FALSE_ALARM, assert_mean

KINDS = ["random", "antithetic", "sobol", "sobol-antithetic"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("draw", "law"), [(points.uniform, "uniform"), (points.normal, "norm")])
def test_every_point_has_the_right_law_and_independent_coordinates(draw, law, kind, rng):
    x = draw(6, 3, kind=kind, replicates=4000, rng=rng)
    assert x.shape == (4000, 6, 3)
    assert stats.kstest(x.reshape(4000, -1), law).pvalue.min() > FALSE_ALARM / 18
    centred = getattr(stats, law).cdf(x) - 0.5
    assert_mean((centred * np.roll(centred, 1, axis=2)).reshape(4000, -1), 0)


@pytest.mark.parametrize(("size", "dimension"), [(1, 1), (64, 7), (4096, 40)])
def test_the_strata_are_scipys_sobol_points(size, dimension):
    theirs = stats.qmc.Sobol(dimension, scramble=False).random(size) * size
    assert sorted(map(tuple, points.sobol_strata(size, dimension))) == sorted(map(tuple, theirs))


@pytest.mark.parametrize(("levels", "dimension", "replicates"), [(6, 5, 3), (14, 20, 1)])
def test_scrambling_keeps_the_net(levels, dimension, replicates, rng):
    size = 2**levels
    for u in points.uniform(size, dimension, replicates=replicates, rng=rng):
        assert (np.sort(np.floor(u * size), axis=0) == np.arange(size)[:, None]).all()
        for split in range(levels + 1):
            boxes = np.floor(u[:, 0] * 2**split) * size + np.floor(u[:, 1] * 2 ** (levels - split))
            assert len(set(boxes)) == size


def test_replicates_are_uncorrelated_and_have_the_stratified_variance(rng):
    size, chance = 8, 0.3
    u = np.array([points.uniform(size, 1, replicates=2, rng=rng)[..., 0] for _ in range(2000)])
    errors = (u < chance).sum(axis=2) - size * chance
    split = size * chance % 1
    assert_mean(errors**2, split * (1 - split))
    assert_mean(errors[:, 0] * errors[:, 1], 0)


def test_any_block_of_the_sequence_can_be_made_alone(rng):
    directions = ScrambledSobol(rng, 5).directions(8)
    indices = np.array([0, 3, 200, 255])
    assert np.array_equal(words_at(directions, indices), span(directions)[:, indices])


def test_seeds_reproduce_and_differ():
    first, again, other = (points.normal(8, 2, replicates=2, rng=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.isin(first, other).any()
    assert not np.isin(first[0], first[1]).any()


def test_listing_all_the_points_needs_no_copy(rng):
    u = points.uniform(8, 3, replicates=4, rng=rng)
    assert np.shares_memory(u, u.swapaxes(0, 1).reshape(-1, 3))


@pytest.mark.parametrize("dimension", [1, 2, 6])
def test_the_spherical_rule_is_exact_for_cubics_and_unbiased_for_steps(dimension, rng):
    z, weights = points.spherical_radial(dimension, replicates=20_000, rng=rng)
    x = z @ np.full(dimension, dimension**-0.5)
    assert np.allclose((weights * (x + x**2 + x**3)).mean(axis=1), 1)
    assert_mean((weights * (z[..., 0] > 0.8)).mean(axis=1), stats.norm.sf(0.8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: points.uniform(0, 2), "size is 0"),
        (lambda: points.uniform(4, 2.5), "dimension is 2.5"),
        (lambda: points.uniform(4, 2, kind="halton"), "kind is 'halton'"),
        (lambda: points.normal(3, 2, kind="antithetic"), "pairs"),
        (lambda: points.uniform(2, 30_000), "21,201"),
        (lambda: points.uniform(2**30, 100), "past the limit"),
        (lambda: points.spherical_radial(10**5), "past the limit"),
        (lambda: points.uniform(4, 2, rng="one"), "rng is"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(cvmc.InputError, match=message):
        call()


def test_a_whole_float_is_a_count():
    whole = cvmc.points.normal(1024, 2, replicates=3, rng=1)
    assert np.array_equal(cvmc.points.normal(1024.0, 2.0, replicates=3.0, rng=1), whole)
    assert cvmc.points.uniform(1e3, 2, kind="antithetic").shape == (1, 1000, 2)
    assert cvmc.points.sobol_strata(8.0, 2.0).shape == (8, 2)
    assert cvmc.points.spherical_radial(2.0, replicates=3.0)[0].shape == (3, 4, 2)
