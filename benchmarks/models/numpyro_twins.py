"""Seven of the models again, as NumPyro's tutorials would write them.

Each takes the columns of its namesake's data.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints


def eight_schools(school, effect, error):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("schools", len(school)):
        theta = deterministic("theta", mu + tau * sample("z", dist.Normal()))
        sample("effect", dist.Normal(theta, error), obs=effect)


def autoregression(lags, y):
    alpha, sigma = sample("alpha", dist.Normal(0, 10)), sample("sigma", dist.HalfCauchy(2.5))
    with plate("lags", lags.shape[1]):
        beta = sample("beta", dist.Normal(0, 10))
    with plate("times", len(y)):
        sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def garch(series):
    mu = sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    alpha1 = sample("alpha1", dist.Beta(1, 2))  # with beta1, flat over the stationary region
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1))

    def step(variance, y):
        sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, None

    scan(step, 0.25, series[0])


def mixture(y):
    ordered = dist.ImproperUniform(constraints.ordered_vector, (), (2,))
    mu, theta = sample("mu", ordered), sample("theta", dist.Beta(5, 5))
    with plate("components", 2):
        sample("mu_prior", dist.Normal(0, 2), obs=mu)
        sigma = sample("sigma", dist.HalfNormal(2))
    component = dist.Categorical(jnp.stack([theta, 1 - theta]))
    with plate("rows", len(y)):
        sample("y", dist.MixtureSameFamily(component, dist.Normal(mu, sigma)), obs=y)


def horseshoe(x, y):
    intercept, tau = sample("intercept", dist.Normal(0, 5)), sample("global", dist.HalfCauchy(0.1))
    with plate("features", x.shape[1]):
        scales = tau * sample("local", dist.HalfCauchy())
        scales /= jnp.sqrt(1 + (scales / 2) ** 2)
        weights = deterministic("weights", scales * sample("z", dist.Normal()))
    with plate("rows", len(y)):
        sample("y", dist.Bernoulli(logits=intercept + x @ weights), obs=y)


def radon(county, floor, log_radon):
    mean, slope = sample("mean", dist.Normal(0, 5)), sample("slope", dist.Normal(0, 5))
    tau, sigma = sample("tau", dist.HalfNormal()), sample("sigma", dist.HalfNormal())
    with plate("counties", len(np.unique(county))):
        intercepts = sample("county", dist.Normal(mean, tau))
    with plate("homes", len(county)):
        sample("y", dist.Normal(intercepts[county] + slope * floor, sigma), obs=log_radon)


def doctor_visits(x, visits):
    weights = sample("weights", dist.Normal(0, 2.5).expand([x.shape[1]]).to_event(1))
    shape = sample("shape", dist.LogNormal(0, 2.5))
    with plate("rows", len(visits)):
        sample("visits", dist.NegativeBinomial2(jnp.exp(x @ weights), shape), obs=visits)


TWINS = {
    model.__name__: model
    for model in (eight_schools, autoregression, garch, mixture, horseshoe, radon, doctor_visits)
}
