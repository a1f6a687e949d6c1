"""Compare `sample_model` with stored runs of NumPyro's NUTS, on ten models.

python -m benchmarks.numpyro_references [model ...]           compare
python -m benchmarks.numpyro_references --store [model ...]   run NUTS, and store its moments

An error is in Monte Carlo standard errors of the difference, and is the largest over all entries.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

from benchmarks.models.numpyro_examples import EXAMPLES
from jaxsample.interop.numpyro import sample_model

DIRECTORY = Path(__file__).parent / "data/references/numpyro"


def estimate_moments(draws):
    """For shape (chains, draws, ...): the mean and the variance, and their standard errors."""
    draws = np.asarray(draws, float)
    terms = np.stack([draws, (draws - draws.mean((0, 1))) ** 2], 2)
    with np.errstate(invalid="ignore", divide="ignore"):  # constant entries
        errors = terms.std((0, 1)) / np.sqrt(effective_sample_size(terms))
    return np.stack([terms.mean((0, 1)), np.nan_to_num(errors)])


def store_reference(name):
    model, args = EXAMPLES[name]
    sizes = {"num_warmup": 1000, "num_samples": 5000, "num_chains": 2}
    kernel = NUTS(model, target_accept_prob=0.9)
    mcmc = MCMC(kernel, **sizes, chain_method="sequential", progress_bar=False)
    mcmc.run(jax.random.key(0), *args)
    draws = mcmc.get_samples(group_by_chain=True)
    moments = {site: np.float32(estimate_moments(x)) for site, x in draws.items()}
    np.savez_compressed(DIRECTORY / f"{name}.npz", **moments)
    print(f"{name}: {mcmc.get_extra_fields()['diverging'].sum()} of 10,000 diverged", flush=True)


def compute_errors(name, draws):
    """The largest error of a mean and of a variance."""
    reference, errors = np.load(DIRECTORY / f"{name}.npz"), []
    assert set(reference) == set(draws)
    for site, (expected, expected_error) in reference.items():
        actual, actual_error = estimate_moments(draws[site])
        z = abs(actual - expected) / (np.hypot(actual_error, expected_error) + 1e-6)
        errors.append(z.reshape(2, -1).max(1))
    return np.max(errors, 0)


def compare_with_reference(name):
    result = sample_model(jax.random.key(0), *EXAMPLES[name])
    mean_error, variance_error = compute_errors(name, result.draws)
    print(
        f"{name}: error {mean_error:.1f} in means and {variance_error:.1f} in variances, ESS "
        f"{result.diagnosis.min_ess:.0f}, {len(result.problems())} problems",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=list(EXAMPLES))
    parser.add_argument("--store", action="store_true")
    options = parser.parse_args()
    for name in options.models or EXAMPLES:
        (store_reference if options.store else compare_with_reference)(name)
