"""Fit centered random intercepts with nutpie, which has no build for this project's Python.

    PEER_PYTHON benchmarks/nutpie_peer.py DATA.npz SEED

That interpreter needs `nutpie[pymc]`. The output is one line of JSON.
"""

import json
import sys
import time

import arviz
import numpy as np
import nutpie
import pymc


def build_model(data):
    with pymc.Model() as model:
        slopes = pymc.Normal("slopes", 0, 5, shape=data["covariates"].shape[1])
        mean = pymc.Normal("mean", 0, 5) + data["covariates"] @ slopes
        for factor, index in enumerate(data["levels"]):
            scale, shape = pymc.HalfNormal(f"scale_{factor}"), int(index.max()) + 1
            mean += pymc.Normal(f"effects_{factor}", 0, scale, shape=shape)[index]
        pymc.Normal("y", mean, pymc.HalfNormal("sigma"), observed=data["y"])
    return model


def main(path, seed):
    model, start = build_model(np.load(path)), time.perf_counter()
    compiled = nutpie.compile_pymc_model(model)
    compile_seconds = time.perf_counter() - start
    draws = nutpie.sample(compiled, chains=4, seed=int(seed), progress_bar=False).posterior
    seconds = time.perf_counter() - start
    sizes = arviz.ess(draws)
    ess = min(float(sizes[name].min()) for name in sizes.data_vars)
    print(json.dumps({"seconds": seconds, "compile_seconds": compile_seconds, "ess": ess}))


if __name__ == "__main__":
    main(*sys.argv[1:])
