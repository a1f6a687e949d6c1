"""Where pyRiemann 0.12's draws differ from jaxsample's, over the true densities.

python -m examples.pyriemann_comparison
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from pyriemann import datasets as theirs
from scipy import stats

from jaxsample.interop import pyriemann as ours


def compute_gap_density(gaps, beta):
    density = np.exp(-(gaps**2) / 4) * np.sinh(gaps / 2) ** beta
    return density / np.trapezoid(density, gaps)


def main(count=3000, path=Path("results/pyriemann.png")):
    gaps, sums = np.linspace(0, 8, 400), np.linspace(-4, 4, 400)
    cases = [
        ("2 x 2 real, σ = 1", np.eye(2), 1.0, gaps, compute_gap_density(gaps, 1)),
        ("2 x 2 complex, σ = 1", np.eye(2, dtype=complex), 1.0, gaps, compute_gap_density(gaps, 2)),
        ("3 x 3 real, σ = 0.1", np.eye(3), 0.1, sums, stats.norm(0, 0.1 * 3**0.5).pdf(sums)),
    ]
    figure, axes = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
    for axis, (title, mean, sigma, grid, density) in zip(axes, cases, strict=True):
        n = len(mean)
        for name, library in (("pyRiemann 0.12", theirs), ("jaxsample", ours)):
            x = library.sample_gaussian(count, mean, sigma * n**0.5, random_state=0)
            r = np.log(np.linalg.eigvalsh(x))
            values = np.ptp(r, axis=1) if n == 2 else r.sum(1)
            axis.hist(values, grid[:: 10 if n == 2 else 5], density=True, alpha=0.5, label=name)
            ratio = r.sum(1).var() / (n * sigma**2)
            print(
                f"{title}, {name}: E[d²] {(r**2).sum(1).mean():.3f}, Var[log det]/nσ² {ratio:.2f}"
            )
        axis.plot(grid, density, "k", label="true density")
        axis.set(title=title, xlabel="gap between log-eigenvalues" if n == 2 else "log det X")
    axes[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main()
