"""Ten models in the style of NumPyro's examples, each with simulated data.

`EXAMPLES` maps a name to a model and its arguments. So does `TIMED`, for the models that are timed
against `MCMC`. The data comes from `RandomState`, whose streams never change, so the stored
references stay valid.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import OrderedTransform
from numpyro.infer.reparam import LocScaleReparam
from scipy.linalg import expm
from scipy.special import expit

from jaxsample.interop.numpyro import RiemannianGaussian


def sample_coefficients(name, count):
    return sample(name, dist.Normal(0, 2).expand([count]).to_event(1))


def sample_ordered(name, count, scale):
    base = dist.Normal(0, scale).expand([count])
    return sample(name, dist.TransformedDistribution(base, OrderedTransform()))


def batting(at_bats, hits):
    loc, scale = sample("loc", dist.Normal(-1, 1)), sample("scale", dist.HalfNormal(1))
    with plate("players", len(hits)), handlers.reparam(config={"ability": LocScaleReparam(0)}):
        ability = sample("ability", dist.Normal(loc, scale))
        sample("hits", dist.Binomial(at_bats, logits=ability), obs=hits)


def zero_inflated(x, counts):
    gate, shape = sample("gate", dist.Beta(2, 2)), sample("shape", dist.Gamma(2, 0.5))
    mean = jnp.exp(x @ sample_coefficients("weights", x.shape[1]))
    with plate("rows", len(counts)):
        sample("counts", dist.ZeroInflatedNegativeBinomial2(mean, shape, gate=gate), obs=counts)


def beta_binomial(x, trials, successes):
    precision = sample("precision", dist.Gamma(2, 0.1))
    mean = 1 / (1 + jnp.exp(-x @ sample_coefficients("weights", x.shape[1])))
    with plate("rows", len(trials)):
        counts = dist.BetaBinomial(mean * precision, (1 - mean) * precision, trials)
        sample("successes", counts, obs=successes)


def occupancy(x, detections):
    logits = x @ sample_coefficients("weights", x.shape[1])
    detection = sample("detection", dist.Uniform())
    with plate("locations", len(x), dim=-2):
        is_occupied = sample("is_occupied", dist.Bernoulli(logits=logits[:, None]))
        with plate("visits", detections.shape[1], dim=-1):
            sample("detections", dist.Bernoulli(is_occupied * detection), obs=detections)


def poisson_mixture(counts):
    weights = sample("weights", dist.Dirichlet(np.full(3, 2.0)))
    rates = deterministic("rates", jnp.exp(sample_ordered("log_rates", 3, 1.0)))
    with plate("rows", len(counts)):
        component = sample("component", dist.Categorical(weights))
        sample("counts", dist.Poisson(rates[component]), obs=counts)


def hidden_markov(y):
    transitions = sample("transitions", dist.Dirichlet(1 + 4 * np.eye(2)).to_event(1))
    means, noise = sample_ordered("means", 2, 2.0), sample("noise", dist.HalfNormal(2))

    def step(previous, observation):
        state = sample("state", dist.Categorical(transitions[previous]))
        sample("y", dist.Normal(means[state], noise), obs=observation)
        return state, None

    scan(step, 0, y)


def ordinal(x, ratings):
    cutpoints, slope = sample_ordered("cutpoints", 3, 2.0), sample("slope", dist.Normal(0, 2))
    with plate("rows", len(x)):
        sample("ratings", dist.OrderedLogistic(slope * x, cutpoints), obs=ratings)


def survival(x, times, is_censored):
    shape = sample("shape", dist.LogNormal(0, 1))
    scale = jnp.exp(x @ sample_coefficients("weights", x.shape[1]))
    with plate("patients", len(times)):
        sample("times", dist.Weibull(scale, shape).mask(~is_censored), obs=times)
        factor("survived", jnp.where(is_censored, -((times / scale) ** shape), 0))


def varying_slopes(group, x, y):
    means, noise = sample_coefficients("means", 2), sample("noise", dist.Exponential())
    scales = sample("scales", dist.Exponential().expand([2]).to_event(1))
    cholesky = scales[:, None] * sample("correlation", dist.LKJCholesky(2, 2.0))
    with plate("groups", len(np.unique(group))):
        effects = sample("effects", dist.MultivariateNormal(means, scale_tril=cholesky))
    with plate("rows", len(y)):
        sample("y", dist.Normal(effects[group, 0] + effects[group, 1] * x, noise), obs=y)


def gaussian_process(x, y):
    names = "amplitude", "length", "noise"
    amplitude, length, noise = (sample(name, dist.LogNormal(-0.5, 1)) for name in names)
    kernel = amplitude**2 * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2)
    sample("y", dist.MultivariateNormal(0, kernel + noise**2 * np.eye(len(x))), obs=y)


def negative_binomial(x, counts):
    mean = jnp.exp(x @ sample_coefficients("weights", x.shape[1]))
    shape = sample("shape", dist.Gamma(2, 0.5))
    with plate("rows", len(counts)):
        sample("counts", dist.NegativeBinomial2(mean, shape), obs=counts)


def covariance_hierarchy(subject, trials):
    population = sample("population", RiemannianGaussian(np.eye(3), 1.0))
    between, within = (sample(name, dist.HalfNormal()) for name in ("between", "within"))
    with plate("subjects", 6):
        centers = sample("centers", RiemannianGaussian(population, between))
    with plate("rows", len(trials)):
        sample("trials", RiemannianGaussian(centers[subject], within), obs=trials)


def simulate_covariances():
    rng, subject = np.random.RandomState(0), np.arange(120) // 20
    roots = [expm((x + x.mT) / 4) for x in np.split(rng.normal(size=(126, 3, 3)) / 2, [6])]
    factors = roots[0][subject] @ roots[1]
    return subject, factors @ factors.mT


def simulate_examples():
    rng, n = np.random.RandomState(0), 400
    x = np.c_[np.ones(n), rng.normal(size=(n, 2))]
    predictor = x @ [1.0, 0.5, -0.3]
    at_bats, trials = rng.randint(30, 200, 18), rng.randint(5, 40, n)
    hits = rng.binomial(at_bats, expit(rng.normal(-1, 0.3, 18)))
    counts = rng.poisson(np.exp(predictor) * rng.gamma(3, 1 / 3, n)) * (rng.rand(n) > 0.3)
    successes = rng.binomial(trials, rng.beta(8 * expit(predictor), 8 * expit(-predictor)))
    detections = (rng.rand(n, 1) < expit(predictor)[:, None]) & (rng.rand(n, 4) < 0.4)
    states = np.cumsum(rng.rand(100) < 0.15) % 2
    ratings = np.digitize(x[:, 1] + rng.logistic(size=n), [-1, 0.3, 1.5])
    times = np.exp(predictor) * rng.weibull(1.5, n)
    group, inputs = np.arange(n) % 16, np.linspace(-3, 3, 30)
    effects = rng.multivariate_normal([2, -1], [[1, -0.4], [-0.4, 0.5]], 16)[group]
    arguments = {
        batting: (at_bats, hits),
        zero_inflated: (x, counts),
        beta_binomial: (x, trials, successes),
        occupancy: (x, detections.astype(int)),
        poisson_mixture: (rng.poisson(rng.choice([1, 7, 25], n, p=[0.5, 0.3, 0.2])),),
        hidden_markov: (rng.normal(3 * states - 1, 0.8),),
        ordinal: (x[:, 1], ratings),
        survival: (x, np.minimum(times, 4), times > 4),
        varying_slopes: (group, x[:, 1], rng.normal((effects * x[:, :2]).sum(1), 0.5)),
        gaussian_process: (inputs, rng.normal(np.sin(2 * inputs), 0.3)),
    }
    return {model.__name__: (model, args) for model, args in arguments.items()}


EXAMPLES = simulate_examples()
TIMED = {name: EXAMPLES[name] for name in ("zero_inflated", "beta_binomial")} | {
    "negative_binomial": (negative_binomial, EXAMPLES["zero_inflated"][1]),
    "covariance_hierarchy": (covariance_hierarchy, simulate_covariances()),
}
