"""From the prior predictive to a comparison by leave-one-out, for two models of yarn breaks.

python -m examples.numpyro_workflow

The data is R's `warpbreaks`, from L. H. C. Tippett (1950), Technological Applications of
Statistics: breaks on nine looms for each of two wools at three tensions.
"""

from pathlib import Path

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from jaxsample.interop.numpyro import sample_model

BREAKS = np.ravel(
    [
        [26, 30, 54, 25, 70, 52, 51, 26, 67],
        [18, 21, 29, 17, 12, 18, 35, 30, 36],
        [36, 21, 24, 18, 10, 43, 28, 15, 26],
        [27, 14, 29, 19, 29, 31, 41, 20, 44],
        [42, 26, 19, 16, 39, 28, 21, 39, 29],
        [20, 21, 24, 17, 13, 15, 15, 16, 28],
    ]
)
WOOL, TENSION = np.divmod(np.arange(54) // 9, 3)
COORDS = {"wools": ["A", "B"], "tensions": ["low", "medium", "high"]}


def model(wool, tension, breaks, is_overdispersed):
    with numpyro.plate("tensions", 3), numpyro.plate("wools", 2):
        rate = numpyro.sample("rate", dist.LogNormal(jnp.log(25), 0.7))
    counts = dist.Poisson(rate[wool, tension])
    if is_overdispersed:
        shape = numpyro.sample("shape", dist.LogNormal(2, 1.5))
        counts = dist.NegativeBinomial2(rate[wool, tension], shape)
    with numpyro.plate("looms", len(breaks)):
        numpyro.sample("breaks", counts, obs=breaks)


def main(output_directory=Path("results"), **options):
    fits = {}
    for name, is_overdispersed in [("Poisson", False), ("negative binomial", True)]:
        arguments = WOOL, TENSION, BREAKS, is_overdispersed
        result = sample_model(jax.random.key(0), model, arguments, **options)
        print(f"{name}\n{result}\n")
        fits[name] = result.to_arviz(
            coords=COORDS, log_likelihood=True, posterior_predictive=True, prior=True
        )
    comparison = arviz.compare(fits)
    print(comparison.to_string())
    best = fits[comparison.index[0]]
    print(arviz.psense_summary(best).to_string())

    plots = {
        "prior_predictive": arviz.plot_ppc_dist(best, group="prior_predictive", kind="ecdf"),
        "posterior": arviz.plot_forest(best, var_names=["rate"], combined=True),
        "posterior_predictive": arviz.plot_ppc_dist(best, kind="ecdf"),
        "loo_pit": arviz.plot_loo_pit(best),
        "comparison": arviz.plot_compare(comparison),
    }
    output_directory.mkdir(exist_ok=True)
    for name, plot in plots.items():
        plot.savefig(output_directory / f"warpbreaks_{name}.png", bbox_inches="tight")
    return comparison


if __name__ == "__main__":
    main()
