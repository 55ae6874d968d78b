"""Sparse and labelled arguments."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cvmc

LOC = np.random.default_rng(1).normal(size=(6, 3))
BATCH, EFFECTS = np.eye(2)[[0, 1, 1, 0, 1, 0]], np.array([[0.0, 1, 2], [3, 4, 5]]) / 5


def decoder(z, batch):
    return np.exp(z + batch @ EFFECTS)


def expect(decoder, loc, scale, *covariates):
    return cvmc.latent.expect(decoder, loc, scale, *covariates, rng=1).value


@pytest.mark.parametrize("family", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_a_sparse_covariate_reaches_the_decoder_sparse(layout, family):
    def of_sparse(z, batch):
        return decoder(z, batch.toarray())

    batch = getattr(sparse, f"{layout}_{family}")(BATCH)
    for each in (decoder, of_sparse):
        np.testing.assert_allclose(expect(each, LOC, 0.3, batch), expect(decoder, LOC, 0.3, BATCH))


def test_sparse_means_and_outputs_are_made_dense():
    found = expect(lambda z: sparse.csr_array(np.exp(z)), sparse.csr_matrix(LOC), 0.3)
    np.testing.assert_allclose(found, expect(np.exp, LOC, 0.3))
    with pytest.raises(cvmc.InputError, match=r"Covariate 0 has shape \(5, 2\)"):
        expect(decoder, LOC, 0.3, sparse.csr_array(BATCH[:5]))


@pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_sparse_tensor_as_a_covariate(layout):
    torch = pytest.importorskip("torch")
    batch = getattr(torch.tensor(BATCH), f"to_sparse_{layout}")()
    found = expect(
        lambda z, batch: (z + batch @ torch.tensor(EFFECTS)).exp(), torch.tensor(LOC), 0.3, batch
    )
    np.testing.assert_allclose(found, expect(decoder, LOC, 0.3, BATCH))


def test_a_sparse_jax_array_as_a_covariate():
    batch = pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(BATCH)
    found = expect(lambda z, batch: decoder(z, np.asarray(batch.todense())), LOC, 0.3, batch)
    np.testing.assert_allclose(found, expect(decoder, LOC, 0.3, BATCH))


@pytest.mark.parametrize("library", ["pandas", "xarray"])
def test_labelled_arguments_in_different_orders_are_refused(library):
    labelled = pytest.importorskip(library)
    loc, scale, batch = map(pd.DataFrame, (LOC, np.abs(LOC) / 5, BATCH))
    arguments = [
        (loc, scale[::-1], batch),
        (loc, scale, batch[::-1]),
        (loc, scale, batch.set_axis(batch.index + 2)),
        (loc, scale[[2, 1, 0]], batch),
        (loc, scale.iloc[0][::-1], batch),
    ]
    convert = (lambda table: table) if library == "pandas" else labelled.DataArray
    for each in arguments:
        with pytest.raises(cvmc.InputError, match="different order"):
            expect(decoder, *map(convert, each))
    found = expect(decoder, *map(convert, (loc, scale, batch)))
    np.testing.assert_allclose(found, expect(decoder, LOC, np.abs(LOC) / 5, BATCH))


def test_a_series_of_scales_runs_over_the_dimensions_even_of_a_square_table():
    loc, scale = pd.DataFrame(LOC[:3], index=[2, 0, 1]), pd.Series([0.1, 0.2, 0.3])
    np.testing.assert_allclose(expect(np.exp, loc, scale), expect(np.exp, LOC[:3], scale.values))
