"""The posterior mean expression of single cells, under a frozen negative-binomial VAE.

    pip install ".[torch]" scanpy
    python examples/single_cell.py

It trains a small VAE on scanpy's pbmc68k_reduced (700 cells, 765 genes), freezes it, and averages
the decoder over each cell's posterior in several ways. Each is scored against a much longer run,
by its mean squared error at equal time. `--counts FILE.npy` takes another cells-by-genes matrix.

The errors here are Monte Carlo errors alone. More draws add no donors and no cells, and say nothing
about whether the model is right: to compare groups, treat donors as the independent units.
"""

import argparse
import warnings

import numpy as np
import torch
from torch import nn

import cvmc

LATENT, HIDDEN = 10, 128
ACTIVATIONS = {"softplus": nn.Softplus, "tanh": nn.Tanh, "relu": nn.ReLU}
METHODS = {
    "plain draws": {"points": "random", "controls": None},
    "Taylor, order 1": {"points": "random", "controls": cvmc.controls.Taylor(1)},
    "Taylor, order 2": {"points": "random", "controls": cvmc.controls.Taylor(2)},
    "Sobol": {"points": "sobol", "controls": None},
    "Sobol and Hermite": {"points": "sobol-antithetic", "controls": "polynomial"},
    "default": {},
}


def pbmc_counts():
    import scanpy

    cells = scanpy.datasets.pbmc68k_reduced()
    totals = cells.obs["n_counts"].to_numpy()[:, None]
    return np.round(np.expm1(cells.raw.X.toarray()) * totals / 1e4)


class Model(nn.Module):
    def __init__(self, genes, activation):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(genes, HIDDEN), activation(), nn.Linear(HIDDEN, 2 * LATENT)
        )
        self.shares = nn.Sequential(
            nn.Linear(LATENT, HIDDEN), activation(), nn.Linear(HIDDEN, genes), nn.Softmax(-1)
        )
        self.log_dispersion = nn.Parameter(torch.zeros(genes))

    def posterior(self, counts):
        loc, log_scale = self.encoder(counts.log1p()).chunk(2, dim=-1)
        return torch.distributions.Normal(loc, log_scale.exp())

    def decode(self, z, library_size):
        """The expected count of each gene."""
        return self.shares(z) * library_size[:, None]

    def loss(self, counts):
        posterior = self.posterior(counts)
        means = self.decode(posterior.rsample(), counts.sum(dim=1))
        odds = (means + 1e-8).log() - self.log_dispersion
        likelihood = torch.distributions.NegativeBinomial(self.log_dispersion.exp(), logits=odds)
        divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
        return (divergence.sum() - likelihood.log_prob(counts).sum()) / len(counts)


def trained(counts, activation, epochs):
    torch.manual_seed(0)
    model = Model(counts.shape[1], ACTIVATIONS[activation])
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(counts)).split(128):
            optimiser.zero_grad()
            model.loss(counts[batch]).backward()
            optimiser.step()
    return model.requires_grad_(False)


def arguments_for(model, counts):
    """The decoder, each cell's posterior, and its library size as a covariate."""
    posterior = model.posterior(counts)
    return model.decode, posterior.loc, posterior.scale, counts.sum(dim=1)


def scored(arguments, reference, **options):
    """One method's evaluations a cell, seconds, mean squared error and coverage."""
    runs = [cvmc.latent.expect(*arguments, rng=seed, **options) for seed in (1, 2, 3)]
    seconds = min(run.details["seconds"] for run in runs)
    error = np.mean([(run.value - reference) ** 2 for run in runs])
    low, high = runs[0].confidence_interval()
    return runs[0].evaluations, seconds, error, np.mean((low <= reference) & (reference <= high))


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--counts", help="a .npy matrix of cells by genes")
    parser.add_argument("--activation", choices=ACTIVATIONS, default="softplus")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--cells", type=int, default=200, help="how many cells to average for")
    parser.add_argument("--reference-draws", type=int, default=8192)
    given = parser.parse_args(command_line)
    counts = pbmc_counts() if given.counts is None else np.load(given.counts)
    counts = torch.tensor(counts, dtype=torch.float32)
    model = trained(counts, given.activation, given.epochs)

    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    arguments = arguments_for(model, counts[: given.cells])
    reference = cvmc.latent.expect(*arguments, n=given.reference_draws, rng=0).value
    print(f"{'method':18} evaluations  seconds       MSE  covered  gain at equal time")
    for n in (41, 261):
        scores = {name: scored(arguments, reference, n=n, **how) for name, how in METHODS.items()}
        # Plain draws' error falls as 1/time, so this product gives it at any method's time.
        plain = scores["plain draws"][1] * scores["plain draws"][2]
        for name, (evaluations, seconds, error, covered) in scores.items():
            row = f"{name:18} {evaluations:11} {seconds:8.2f} {error:9.2e} {covered:8.1%}"
            print(f"{row} {plain / (seconds * error):18,.1f}x")
    print("More draws add no donors or cells: these are Monte Carlo errors, not biological ones.")


if __name__ == "__main__":
    main()
