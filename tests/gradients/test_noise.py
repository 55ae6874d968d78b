"""The controls do what they are for."""

import numpy as np
import pytest

import cvmc
from tests.gradients.models import METHODS, curved, dist, replicates, taught, torch


def variance(family, method, function=curved, objective="Elbo", n_draws=8):
    """Of the family's own parameters, within about 5%."""
    estimator = getattr(cvmc.gradients.torch, objective)(method=method, n_draws=n_draws)
    if method not in ("pathwise", "stl", "leave-one-out", "score", "dreg"):
        taught(estimator, family, 60, function)
    return replicates(estimator, family, 10_000, function)[1][:, :-1].var(axis=0).sum()


def rough(z, weight):
    """No polynomial fits this, and its log density is flat beside that of q."""
    return weight * torch.cos(5.0 * z).sum(-1) / 5


def heavy(z, weight):
    """Under a wide q, the slope that suits the location's control does not suit the scale's."""
    return -torch.log1p((30.0 * z) ** 2).sum(-1)


@pytest.mark.parametrize("n_draws", [1, 2, 8])
def test_the_scale_is_not_made_noisier_for_the_sake_of_the_location(n_draws):
    def of_scale(method):
        elbo = taught(
            cvmc.gradients.torch.Elbo(method=method, n_draws=n_draws), "normal", 100, heavy
        )
        return replicates(elbo, "normal", 10_000, heavy)[1][:, 2:4].var(axis=0).sum()

    assert of_scale("auto") < 1.25 * of_scale("pathwise")


@pytest.mark.parametrize("function", [curved, rough])
@pytest.mark.parametrize("family", METHODS)
def test_auto_is_never_noticeably_noisier_than_the_best_plain_method(family, function):
    plain = {"pathwise", "stl", "leave-one-out"} & set(METHODS[family])
    best = min(variance(family, method, function) for method in plain)
    assert variance(family, "auto", function) < 1.25 * best


@pytest.mark.parametrize(
    ("method", "plain"),
    [
        ("moving-average", "score"),
        ("leave-one-out", "score"),
        ("black-box", "score"),
        ("score-delta", "leave-one-out"),
        ("delta", "stl"),
        ("quadratic", "stl"),
        ("auto", "quadratic"),
    ],
)
def test_each_control_beats_what_it_adjusts(method, plain):
    def lowered(z, weight):
        return curved(z, weight) - 10

    assert variance("normal", method, lowered) < variance("normal", plain, lowered)


def test_the_learned_weight_puts_the_score_term_back_where_it_helps():
    def flat_target(z, weight):
        return -0.01 * (z * z).sum(-1)

    sticking, weighted = (variance("normal", x, flat_target) for x in ("stl", "weighted-stl"))
    assert weighted < variance("normal", "pathwise", flat_target) < sticking


@pytest.mark.parametrize("method", ["auto", "delta", "quadratic"])
def test_a_gaussian_target_loses_nearly_all_its_noise(method):
    def gaussian(z, weight):
        return curved(z, 0.0)

    assert variance("normal", method, gaussian) < 1e-3 * variance("normal", "stl", gaussian)


@pytest.mark.parametrize("family", ["normal", "gamma", "bernoulli"])
def test_one_huge_step_does_not_undo_what_was_learned(family):
    elbo = taught(cvmc.gradients.torch.Elbo(), family, 40)
    before = replicates(elbo, family, 4000)[1][:, :-1].var(axis=0).sum()
    replicates(elbo.train(), family, 8, lambda z, weight: curved(z, 1e9 * weight))
    after = replicates(taught(elbo, family, 5), family, 4000)[1][:, :-1].var(axis=0).sum()
    plain = variance(family, "leave-one-out" if family == "bernoulli" else "stl", n_draws=16)
    assert after < 2 * before + plain / 2


@pytest.mark.parametrize("logit", [0.0, -5.0])
def test_pairs_are_learned_at_the_optimum_even_of_rare_classes(logit):
    """There, no variable has an effect of its own left."""
    couplings, chance = torch.randn(6, 6).triu(1), torch.tensor(logit).sigmoid()

    def log_joint(z):
        return logit * z.sum(-1) + (((z - chance) @ couplings) * (z - chance)).sum(-1)

    def noise(elbo, rows):
        logits = torch.full((rows, 6), logit, requires_grad=True)
        elbo(log_joint, dist.Independent(dist.Bernoulli(logits=logits), 1)).backward()
        return logits.grad.square().mean()

    elbo = cvmc.gradients.torch.Elbo()
    for _ in range(150):
        noise(elbo, 1)
    plain = noise(cvmc.gradients.torch.Elbo(method="leave-one-out"), 20_000)
    assert noise(elbo, 20_000) < plain * (0.1 if logit == 0 else 1.5)


def test_double_reparameterisation_quietens_a_tight_bound():
    options = {"objective": "ImportanceWeighted", "n_draws": 32}

    def near(z, weight):
        return -(((z - torch.tensor([0.3, -0.4])) / 0.5) ** 2).sum(-1) / 2

    assert variance("normal", "dreg", near, **options) < variance(
        "normal", "pathwise", near, **options
    )


@pytest.mark.parametrize("rate", [0.03, 1.0])
def test_training_reaches_the_posterior_even_at_a_high_learning_rate(rate):
    loc, log_scale = (torch.zeros(3, requires_grad=True) for _ in range(2))
    mean, scale = torch.tensor([1.0, -2.0, 0.5]), torch.tensor([0.05, 1.0, 3.0])
    elbo, optimiser = (
        cvmc.gradients.torch.Elbo(),
        torch.optim.Adam([loc, log_scale], rate, (0.9, 0.9)),
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 400)
    for _ in range(400):
        optimiser.zero_grad()
        q = dist.Normal(loc, log_scale.exp())
        elbo(lambda z: -0.5 * (((z - mean) / scale) ** 2).sum(), q).backward()
        optimiser.step()
        schedule.step()
    assert np.all(dist.kl_divergence(q, dist.Normal(mean, scale)).detach().numpy() < 1e-3)
