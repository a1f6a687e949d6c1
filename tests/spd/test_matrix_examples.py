import re

import matplotlib
import pytest

from examples import emg_augmentation, variational_covariance

pytestmark = pytest.mark.usefixtures("unoptimized")

matplotlib.use("Agg")


def parse_numbers(capsys):
    return [float(x) for x in re.findall(r"[-+]?\d+\.\d+", capsys.readouterr().out)]


@pytest.mark.slow
def test_variational_model_finds_the_known_posterior(capsys):
    variational_covariance.main()
    distance, sd, true_sd = parse_numbers(capsys)
    assert distance < 0.04 and sd == pytest.approx(true_sd, rel=0.1)


def test_augmentation_is_reported_with_its_plot(capsys, tmp_path):
    emg_augmentation.main([10], 2, ["wrapped"], tmp_path / "emg.png")
    accuracy, change, _ = parse_numbers(capsys)
    assert accuracy > 80 and abs(change) < 5 and (tmp_path / "emg.png").exists()
