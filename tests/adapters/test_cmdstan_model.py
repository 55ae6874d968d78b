"""A Stan run without diagnostic files, scored by its compiled model."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import cvmc
from tests.adapters.data import stan_stand_in as stand_in
from tests.assertions import codes

pytestmark = [
    pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning"),
    pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script"),
]


@pytest.fixture
def run(tmp_path, rng):
    model = tmp_path / "model"
    model.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{stand_in.__file__}" "$@"\n')
    model.chmod(0o755)
    (tmp_path / "data.json").write_text('{"centre": 5}')
    for chain in range(2):
        u = rng.normal([5, 0, 0, 0], size=(500, 4))
        u[:, 1], u[:, 2] = np.log(rng.gamma(3, size=500)), rng.logistic(size=500)
        table = np.c_[stand_in.log_prob(u, 5)[:, 0], stand_in.constrained(u)]
        stand_in.write(tmp_path / f"{chain}.csv", stand_in.NAMES, table, 6, "# file = data.json\n")
    return tmp_path, model


def test_bounded_parameters_are_recovered_and_the_others_set_aside(run):
    folder, model = run
    table = cvmc.mcmc.summary(folder, model=model)
    laws = stats.norm(5), stats.gamma(3, 2), stats.uniform(-1, 4), stats.norm(5, 2**0.5)
    truth = np.array([law.ppf(table.levels) for law in laws])
    assert np.all(np.abs(table.quantiles - truth) < 5 * table.mcse_quantiles)
    assert table.gain[:3].min() > 100
    assert "wrong-scores" not in codes(table)
    assert "draws of 't' cannot" in table.findings[0].message
    given = cvmc.mcmc.summary(folder, model=model, data={"centre": np.array(5.0)})
    np.testing.assert_array_equal(given.mean, table.mean)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"centre": 5.2}}, "differs by about"),
        ({"data": {}}, "variable does not exist: centre"),
        ({"data": "gone.json"}, "not found at gone.json"),
        ({"model": "gone"}, "compiled executable"),
        ({"model": __file__}, "cannot be run"),
        ({"model": None}, "compiled model"),
    ],
)
def test_another_model_or_other_data_are_refused(run, options, message):
    with pytest.raises(cvmc.InputError, match=message):
        cvmc.mcmc.summary(run[0], **{"model": run[1], **options})


def test_a_real_model_is_scored_where_cmdstan_is_installed(tmp_path):
    cmdstanpy = pytest.importorskip("cmdstanpy")
    try:
        cmdstanpy.cmdstan_path()
    except ValueError:
        pytest.skip("CmdStan is not installed")
    source = shutil.copy(Path(stand_in.__file__).with_name("shares.stan"), tmp_path)
    model = cmdstanpy.CmdStanModel(stan_file=source)
    table = cvmc.mcmc.summary(model.sample(seed=1, show_progress=False), model=model)
    row = table.names.index("s")
    truth = stats.gamma(3, scale=1 / 2).ppf(table.levels)
    assert np.all(np.abs(table.quantiles[row] - truth) < 5 * table.mcse_quantiles[row])
    assert table.gain[row] > 100
