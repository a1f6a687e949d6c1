"""Every example runs at a small size, and so does the code in the README and the docs."""

import re
import runpy

import jax
import matplotlib
import numpy as np
import pytest

from examples import (
    diabetes_network,
    equinox_regression,
    flax_convolution,
    flax_digits,
    functional_chains,
    paper_experiment,
    paper_figures,
    pyriemann_comparison,
    region_covariances,
    rejection_speedup,
)
from tests.support import ROOT, mark_slow

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
SHORT = {"num_draws": 100, "num_warmup": 300, "steps_per_draw": 20, "devices": jax.devices()[:1]}


def parse_output(capsys, pattern):
    values = re.findall(pattern.replace("#", r"(-?\d+\.\d+)"), capsys.readouterr().out)
    assert values
    return np.array(values, float)


def test_region_covariances(capsys):
    region_covariances.main()
    accuracy, real, synthetic = parse_output(capsys, r"accuracy #, mean d² # held out and #").T
    assert accuracy.mean() > 0.7
    np.testing.assert_allclose(synthetic, real, rtol=0.15)


@pytest.mark.slow
def test_diabetes_network(capsys):
    diabetes_network.main(**SHORT)
    error, coverage = parse_output(capsys, r"RMSE: #\n.*cover: #")[0]
    assert error < 0.85 and 0.8 < coverage < 0.98


@pytest.mark.slow
def test_flax_digits(capsys):
    flax_digits.main(**{**SHORT, "num_draws": 30, "num_chains": 1})
    assert parse_output(capsys, r"accuracy #").min() > 0.88


@pytest.mark.slow
def test_flax_convolution(capsys):
    flax_convolution.main(**{**SHORT, "num_draws": 10, "num_chains": 1})
    assert parse_output(capsys, r"accuracy #").min() > 0.85


@pytest.mark.slow
def test_equinox_regression(capsys):
    equinox_regression.main(**SHORT)
    mean, sd = parse_output(capsys, r"= # ± #").T
    assert abs(mean[1] - np.sin(1.5)) < 0.15 and sd[2] > 3 * sd[1]


@pytest.mark.slow
def test_functional_chains(capsys, unoptimized):
    functional_chains.main()
    values, expected = parse_output(capsys, r"mean #, expected #").T
    assert len(values) == 3
    np.testing.assert_allclose(values, expected, rtol=0.02)


def test_optax_loop(capsys):
    runpy.run_module("examples.optax_loop")
    sampled, true = parse_output(capsys, r": # ± #")
    np.testing.assert_allclose(sampled, true, atol=0.015)


@pytest.mark.slow
def test_plots(tmp_path, capsys, unoptimized):
    pyriemann_comparison.main(200, tmp_path / "distributions.png")
    assert parse_output(capsys, r"3 x 3.*nσ² #") == pytest.approx([50, 1], rel=0.5)
    rejection_speedup.main([10], [1], tmp_path / "speed.png")
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.slow
def test_paper_experiment_uses_the_data_in_its_directory(tmp_path, capsys, unoptimized):
    x = np.linspace(-0.8, 0.8, 100)
    np.savez(tmp_path / "data_n100_sigma0.02.npz", x=x, y=np.full(100, 5))
    schedule = "--n_points 100 --rho 0.5 --fit_steps 200 --burn_in 20 --gap 5 --runs 1"
    paper_experiment.main(["--folder", str(tmp_path), *schedule.split()])
    paper_figures.main(["--folder", str(tmp_path)])
    risks = parse_output(capsys, r"% \| # \|")
    assert len(risks) == 4 and (risks > 10_000).all()  # it fitted y = 5, far from the true function
    assert len(list(tmp_path.glob("*.png"))) == 4


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = [ROOT / f"docs/{x}.md" for x in ("hard-posteriors", "networks", "transformations")]
LONG_RUNNING_PAGES = {"kernels.md", "networks.md"}  # their sampling outweighs their compilation


@pytest.mark.parametrize("page", mark_slow(PAGES, SLOW_PAGES), ids=lambda page: page.name)
def test_documentation_code_runs_and_links_resolve(page, tmp_path, monkeypatch, request):
    if page.name not in LONG_RUNNING_PAGES:
        request.getfixturevalue("unoptimized")
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {}
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    for block in blocks:
        exec(block, namespace)
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
