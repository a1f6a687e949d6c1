import numpy as np

from jaxsample.chains.diagnostics import diagnose
from jaxsample.posterior.summary import format_summary_table

RNG = np.random.default_rng(0)


def parse_table(draws):
    lines = format_summary_table(draws, diagnose(draws).statistics).splitlines()
    assert lines[0].split()[:4] == ["mean", "sd", "5%", "95%"]
    return {line.split()[0]: line.split()[1:] for line in lines[1:]}


def test_rows_hold_moments_intervals_and_diagnostics():
    year = RNG.normal(2020.25, 0.01, (4, 500))
    draws = {"year": year, "w": RNG.normal(size=(4, 500, 2)), "one": np.ones((4, 500))}
    rows = parse_table(draws | {"empty": np.ones((4, 500, 0))})
    assert list(rows) == ["one", "w[0]", "w[1]", "year"] and rows["one"] == ["1", "0", "1", "1"]
    *estimates, ess, tail_ess, r_hat = map(float, rows["year"])
    expected = [year.mean(), year.std(), *np.quantile(year, [0.05, 0.95])]
    np.testing.assert_allclose(estimates, expected, rtol=0, atol=1e-3)
    assert min(ess, tail_ess) > 1500 and r_hat < 1.01


def test_large_models_are_shortened_but_keep_their_worst_entries():
    draws = {f"layer{index:02}": RNG.normal(size=(4, 50, 100)) for index in range(20)}
    draws["layer19"][0, :, 77] += 10
    rows = parse_table(draws)
    assert len(rows) < 50 and float(rows["layer19[77]"][-1]) > 1.3
    assert rows["layer19:"] == ["98", "more"] and rows["and"] == ["5", "more", "arrays"]
