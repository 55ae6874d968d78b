"""`python -m benchmarks.studies.guide_distributions [numpyro|pyro] [names]`: a Markdown table.

Each distribution of the library is a guide's only site, with every parameter trained. The mean
gradient of our loss is compared with the stock loss's: NumPyro's `Trace_ELBO`, or `TraceGraph_ELBO`
where the site has no reparameterisation, and Pyro's `Trace_ELBO`. Where they differ, both are
compared with central differences of the loss's value, which need no gradient estimator.
"""

import sys
import warnings

import numpy as np

import cvmc

# A difference of this many standard errors has a chance of about 1% anywhere in a sweep.
LIMIT = 4.0
START, STEP = (0.3, 0.1, -0.2), 0.05


def common_cases(d, xp, real, positive, other):
    """The distributions that both libraries build alike, from three trained numbers."""
    pair, weights = xp.stack([real, other]), xp.stack([positive, other + 1])
    simplex, chance = weights / weights.sum(), 1 / (1 + xp.exp(-real))
    lower = xp.eye(2) * weights + xp.asarray([[0.0, 0.0], [1.0, 0.0]]) * real
    return {
        "AsymmetricLaplace": lambda: d.AsymmetricLaplace(real, positive, other),
        "Bernoulli": lambda: d.Bernoulli(logits=real),
        "Beta": lambda: d.Beta(positive + 1, other + 1),
        "BetaBinomial": lambda: d.BetaBinomial(positive, other, 5),
        "Binomial": lambda: d.Binomial(5, chance),
        "Categorical": lambda: d.Categorical(logits=pair),
        "Cauchy": lambda: d.Cauchy(real, positive),
        "Chi2": lambda: d.Chi2(positive + 3),
        "Delta": lambda: d.Delta(real),
        "Dirichlet": lambda: d.Dirichlet(weights + 1),
        "DirichletMultinomial": lambda: d.DirichletMultinomial(weights, 4),
        "ExpandedDistribution": lambda: d.Gumbel(real, positive).expand([2]).to_event(1),
        "Exponential": lambda: d.Exponential(positive),
        "FoldedDistribution": lambda: d.FoldedDistribution(d.Normal(real, positive)),
        "Gamma": lambda: d.Gamma(positive + 1, other),
        "GammaPoisson": lambda: d.GammaPoisson(positive, other),
        "Geometric": lambda: d.Geometric(chance),
        "Gumbel": lambda: d.Gumbel(real, positive),
        "HalfCauchy": lambda: d.HalfCauchy(positive),
        "HalfNormal": lambda: d.HalfNormal(positive),
        "Independent": lambda: d.Normal(pair, weights).to_event(1),
        "InverseGamma": lambda: d.InverseGamma(positive + 2, other),
        "Kumaraswamy": lambda: d.Kumaraswamy(positive + 1, other + 1),
        "LKJ": lambda: d.LKJ(3, positive + 1),
        "LKJCholesky": lambda: d.LKJCholesky(3, positive + 1),
        "Laplace": lambda: d.Laplace(real, positive),
        "LogNormal": lambda: d.LogNormal(real, positive),
        "Logistic": lambda: d.Logistic(real, positive),
        "LowRankMultivariateNormal": lambda: d.LowRankMultivariateNormal(
            pair, lower[:, :1], weights
        ),
        "MaskedDistribution": lambda: d.Laplace(real, positive).mask(False),
        "MixtureSameFamily": lambda: d.MixtureSameFamily(
            d.Categorical(simplex), d.Normal(pair, weights)
        ),
        "Multinomial": lambda: d.Multinomial(4, simplex),
        "MultivariateNormal": lambda: d.MultivariateNormal(pair, scale_tril=lower),
        "MultivariateStudentT": lambda: d.MultivariateStudentT(positive + 4, pair, lower),
        "Normal": lambda: d.Normal(real, positive),
        "OrderedLogistic": lambda: d.OrderedLogistic(real, xp.stack([-positive, other])),
        "Pareto": lambda: d.Pareto(positive, other + 2),
        "Poisson": lambda: d.Poisson(positive),
        "ProjectedNormal": lambda: d.ProjectedNormal(pair),
        "RelaxedBernoulli": lambda: d.RelaxedBernoulli(positive + 1, logits=real),
        "SineBivariateVonMises": lambda: d.SineBivariateVonMises(real, real, positive, other, real),
        "SineSkewed": lambda: d.SineSkewed(
            d.VonMises(real[None], positive[None]).to_event(1), real[None]
        ),
        "SoftLaplace": lambda: d.SoftLaplace(real, positive),
        "StudentT": lambda: d.StudentT(positive + 3, real, other),
        "TransformedDistribution": lambda: d.TransformedDistribution(
            d.Normal(real, positive), d.transforms.SigmoidTransform()
        ),
        "Uniform": lambda: d.Uniform(real, real + positive),
        "VonMises": lambda: d.VonMises(real, positive),
        "Weibull": lambda: d.Weibull(positive, other + 1),
        "Wishart": lambda: d.Wishart(positive + 4, scale_tril=lower),
    }, (pair, weights, simplex, chance, lower)


def numpyro_cases(d, xp, real, positive, other):
    cases, (pair, weights, simplex, chance, lower) = common_cases(d, xp, real, positive, other)
    normal, gamma, eye = (
        lambda: d.Normal(real, positive),
        lambda: d.Gamma(positive + 1, other),
        xp.eye(2),
    )
    return cases | {
        "AsymmetricLaplaceQuantile": lambda: d.AsymmetricLaplaceQuantile(real, positive, chance),
        "BetaNegativeBinomial": lambda: d.BetaNegativeBinomial(positive + 3, other, positive),
        "BetaProportion": lambda: d.BetaProportion(chance, positive + 4),
        "CAR": lambda: d.CAR(pair, chance, positive, 1 - np.eye(2)),
        "CirculantNormal": lambda: d.CirculantNormal(pair, xp.stack([positive + 1, real])),
        "Dagum": lambda: d.Dagum(positive, other + 2, positive),
        "DiscreteUniform": lambda: d.DiscreteUniform(0, 3),
        "DoublyTruncatedPowerLaw": lambda: d.DoublyTruncatedPowerLaw(real - 2, positive, other + 3),
        "EulerMaruyama": lambda: d.EulerMaruyama(
            xp.arange(3.0), lambda x, t: (-real * x, other), normal()
        ),
        "GaussianCopula": lambda: d.GaussianCopula(d.Normal(pair, weights), eye + (1 - eye) * real),
        "GaussianCopulaBeta": lambda: d.GaussianCopulaBeta(
            weights + 1, weights, eye + (1 - eye) * real
        ),
        "GaussianRandomWalk": lambda: d.GaussianRandomWalk(positive, 3),
        "GaussianStateSpace": lambda: d.GaussianStateSpace(3, eye * real, scale_tril=lower),
        "Gompertz": lambda: d.Gompertz(positive, other),
        "HurdleGamma": lambda: d.HurdleGamma(chance, positive + 1, other),
        "HurdleLogNormal": lambda: d.HurdleLogNormal(chance, real, other),
        "HurdleNegativeBinomial2": lambda: d.HurdleNegativeBinomial2(chance, positive, other),
        "HurdlePoisson": lambda: d.HurdlePoisson(chance, positive),
        "InverseWishart": lambda: d.InverseWishart(positive + 5, scale_tril=lower),
        "InverseWishartCholesky": lambda: d.InverseWishartCholesky(positive + 5, scale_tril=lower),
        "LeftTruncatedDistribution": lambda: d.TruncatedNormal(real, positive, low=-other),
        "LeftTruncatedGamma": lambda: d.LeftTruncatedGamma(gamma(), chance),
        "Levy": lambda: d.Levy(real, positive),
        "LogUniform": lambda: d.LogUniform(positive, other + 3),
        "LowerTruncatedPowerLaw": lambda: d.LowerTruncatedPowerLaw(real - 3, positive),
        "MatrixNormal": lambda: d.MatrixNormal(eye * real, lower, lower),
        "MixtureGeneral": lambda: d.MixtureGeneral(
            d.Categorical(simplex), [normal(), d.Laplace(real, other)]
        ),
        "NegativeBinomial2": lambda: d.NegativeBinomial2(positive, other),
        "NegativeBinomialLogits": lambda: d.NegativeBinomialLogits(positive, real),
        "NegativeBinomialProbs": lambda: d.NegativeBinomialProbs(positive, chance),
        "RightTruncatedDistribution": lambda: d.TruncatedCauchy(real, positive, high=other),
        "RightTruncatedGamma": lambda: d.RightTruncatedGamma(gamma(), chance + 2),
        "TruncatedPolyaGamma": lambda: d.TruncatedPolyaGamma(),
        "TwoSidedTruncatedDistribution": lambda: d.TruncatedNormal(
            real, positive, low=-other, high=positive
        ),
        "TwoSidedTruncatedGamma": lambda: d.TwoSidedTruncatedGamma(gamma(), chance, other + 2),
        "WishartCholesky": lambda: d.WishartCholesky(positive + 4, scale_tril=lower),
        "ZeroInflatedNegativeBinomial2": lambda: d.ZeroInflatedNegativeBinomial2(
            positive, other, gate=chance
        ),
        "ZeroInflatedPoisson": lambda: d.ZeroInflatedPoisson(chance, positive),
        "ZeroSumNormal": lambda: d.ZeroSumNormal(positive, (3,)),
    }


def pyro_cases(d, xp, real, positive, other):
    from pyro.distributions.testing.rejection_exponential import RejectionExponential

    cases, (pair, weights, _, chance, lower) = common_cases(d, xp, real, positive, other)
    eye, square = xp.eye(2), xp.stack([pair, weights])

    def joint(size):
        return d.MultivariateNormal(real * xp.ones(size), positive * xp.eye(size))

    def chain(kind):
        return kind(joint(2), eye * real, joint(2), eye, joint(2), duration=2)

    return cases | {
        "AVFMultivariateNormal": lambda: d.AVFMultivariateNormal(
            pair, lower, 0.1 * xp.ones(2, 1, 2)
        ),
        "AffineBeta": lambda: d.AffineBeta(positive + 1, other + 1, real, positive),
        "ContinuousBernoulli": lambda: d.ContinuousBernoulli(logits=real + 1),
        "DiscreteHMM": lambda: d.DiscreteHMM(pair, square, d.Normal(pair, weights), duration=2),
        "Empirical": lambda: d.Empirical(xp.tensor([0.0, 1.0]), pair),
        "ExtendedBetaBinomial": lambda: d.ExtendedBetaBinomial(positive, other, 5),
        "ExtendedBinomial": lambda: d.ExtendedBinomial(5, chance),
        "FisherSnedecor": lambda: d.FisherSnedecor(positive + 4, other + 5),
        "GaussianHMM": lambda: chain(d.GaussianHMM),
        "GaussianScaleMixture": lambda: d.GaussianScaleMixture(weights, pair, weights),
        "GeneralizedPareto": lambda: d.GeneralizedPareto(real, positive, other / 4),
        "IndependentHMM": lambda: d.IndependentHMM(
            d.GaussianHMM(
                joint(1).expand([2]),
                eye[:1, :1] * real,
                joint(1),
                eye[:1, :1],
                joint(1),
                duration=2,
            )
        ),
        "LogisticNormal": lambda: d.LogisticNormal(pair, weights),
        "MaskedMixture": lambda: d.MaskedMixture(
            xp.tensor([True, False]), d.Normal(real, positive), d.Laplace(real, other)
        ).to_event(1),
        "MixtureOfDiagNormals": lambda: d.MixtureOfDiagNormals(square, square.exp(), pair),
        "MixtureOfDiagNormalsSharedCovariance": lambda: d.MixtureOfDiagNormalsSharedCovariance(
            square, weights, pair
        ),
        "NanMaskedMultivariateNormal": lambda: d.NanMaskedMultivariateNormal(
            pair, scale_tril=lower
        ),
        "NanMaskedNormal": lambda: d.NanMaskedNormal(real, positive),
        "NegativeBinomial": lambda: d.NegativeBinomial(positive, chance),
        "OMTMultivariateNormal": lambda: d.OMTMultivariateNormal(pair, lower),
        "OneHotCategorical": lambda: d.OneHotCategorical(logits=pair),
        "OneHotCategoricalStraightThrough": lambda: d.OneHotCategoricalStraightThrough(logits=pair),
        "OneOneMatching": lambda: d.OneOneMatching(square),
        "OneTwoMatching": lambda: d.OneTwoMatching(xp.cat([square, -square])),
        "Rejector": lambda: RejectionExponential(positive, chance),
        "RelaxedBernoulliStraightThrough": lambda: d.RelaxedBernoulliStraightThrough(
            positive + 1, logits=real
        ),
        "RelaxedOneHotCategorical": lambda: d.RelaxedOneHotCategorical(positive + 1, logits=pair),
        "RelaxedOneHotCategoricalStraightThrough": lambda: (
            d.RelaxedOneHotCategoricalStraightThrough(positive + 1, logits=pair)
        ),
        "SkewLogistic": lambda: d.SkewLogistic(real, positive, other),
        "SoftAsymmetricLaplace": lambda: d.SoftAsymmetricLaplace(real, positive, other),
        "SpanningTree": lambda: d.SpanningTree(xp.stack([real, positive, other])),
        "Stable": lambda: d.Stable(1 + chance, real, positive, real),
        "TruncatedPolyaGamma": lambda: d.TruncatedPolyaGamma(xp.ones(())),
        "ZeroInflatedNegativeBinomial": lambda: d.ZeroInflatedNegativeBinomial(
            positive, probs=chance, gate=chance
        ),
        "ZeroInflatedPoisson": lambda: d.ZeroInflatedPoisson(positive, gate=chance),
    }


def programs(ppl, xp, cases, name, parameters):
    """A guide of one site, and a model that rewards a bounded, smooth function of its draw."""

    def site():
        theta = parameters()
        return cases(ppl.distributions, xp, theta[0], xp.exp(theta[1]), xp.exp(theta[2]))[name]()

    def guide():
        ppl.sample("z", site())

    def model():
        flat_prior = ppl.distributions.Delta(xp.zeros(site().shape()), event_dim=site().event_dim)
        z = ppl.sample("z", flat_prior.mask(False))
        flat = 1.0 * z.reshape(-1)
        ppl.factor(
            "reward",
            4 * xp.tanh(flat * (1 + xp.arange(len(flat))) / 3).sum() + 0 * parameters().sum(),
        )

    return model, guide


def numpyro_gradients(name, repeats=4000):
    """Functions that give our gradients, the stock loss's, and central differences."""
    import jax
    import numpyro

    theta, keys = jax.numpy.array(START), jax.random.split(jax.random.key(1), (3, repeats))
    pair = programs(numpyro, jax.numpy, numpyro_cases, name, lambda: numpyro.param("theta", theta))
    site = numpyro.handlers.trace(numpyro.handlers.seed(pair[1], 0)).get_trace()["z"]["fn"]
    stock = numpyro.infer.Trace_ELBO() if site.has_rsample else numpyro.infer.TraceGraph_ELBO()

    def loss_of(elbo):
        return lambda theta, key: elbo.loss(key, {"theta": theta}, *pair)

    def each(function, theta, keys):
        return np.asarray(jax.jit(jax.vmap(function, (None, 0)))(theta, keys))

    def differences():
        value, many = loss_of(stock), jax.random.split(keys[2, 0], 25 * repeats)
        both = each(jax.vmap(value, (0, None)), theta + STEP * np.r_[np.eye(3), -np.eye(3)], many)
        return (both[:, :3] - both[:, 3:]) / (2 * STEP)

    ours = loss_of(cvmc.gradients.numpyro.Elbo(n_draws=4))
    return (
        lambda: each(jax.grad(ours), theta, keys[0]),
        lambda: each(jax.grad(loss_of(stock)), theta, keys[1]),
        differences,
    )


def pyro_gradients(name, repeats=100):
    """As `numpyro_gradients`. The model is built once, since Pyro runs it for every particle."""
    import pyro
    import torch

    torch.manual_seed(1)
    theta = torch.tensor(START, requires_grad=True)
    site = pyro_cases(pyro.distributions, torch, theta[0], theta[1].exp(), theta[2].exp())[name]()
    pair = programs(pyro, torch, lambda *_: {name: lambda: site}, name, lambda: theta)

    def gradients(elbo, count):
        losses = (elbo.differentiable_loss(*pair) for _ in range(count))
        return np.array([torch.autograd.grad(x, theta, retain_graph=True)[0] for x in losses])

    ours, stock = cvmc.gradients.pyro.Elbo(n_draws=8), pyro.infer.Trace_ELBO()
    return lambda: gradients(ours, repeats), lambda: gradients(stock, 6 * repeats), None


def distance(first, second):
    """The largest difference of two means, in standard errors, with a floor for rounding."""
    error = np.sqrt(sum(x.var(axis=0, ddof=1) / len(x) for x in (first, second))) + 1e-4
    return float(np.max(np.abs(first.mean(axis=0) - second.mean(axis=0)) / error))


def verdict(gradients, name):
    try:
        ours, stock, differences = gradients(name)
        theirs = stock()
    except (ImportError, NotImplementedError, RuntimeError, TypeError) as error:
        return f"the stock loss cannot run: {error!r}"
    ours = ours()
    apart = distance(ours, theirs)
    if apart < LIMIT or differences is None:
        return f"{'agrees' if apart < LIMIT else 'DIFFERS'} ({apart:.1f})"
    truth = differences()
    right = distance(ours, truth)
    return (
        f"{'agrees with' if right < LIMIT else 'DIFFERS from'} central differences ({right:.1f}); "
        f"the stock loss is {distance(theirs, truth):.1f} from them"
    )


def main(library, *names):
    warnings.simplefilter("ignore")
    if library == "numpyro":
        from jax import numpy as xp
        from numpyro import distributions

        cases, gradients = numpyro_cases, numpyro_gradients
    else:
        import torch as xp
        from pyro import distributions

        cases, gradients = pyro_cases, pyro_gradients
    print("| Distribution | Mean gradient (standard errors apart) |\n|---|---|")
    for name in names or sorted(cases(distributions, xp, *xp.ones(3))):
        print(f"| {name} | {verdict(gradients, name)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
