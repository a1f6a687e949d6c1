"""Covariances of simulated multichannel trials, and artifacts to add to any covariances."""

from pathlib import Path

import numpy as np

EMG_PATH = Path(__file__).parent / "data" / "spd" / "emg.npz"
EEG_PATH = EMG_PATH.with_name("eeg.npz")
EFFECTS = ("channels", "sources", "dense")
ARTIFACTS = ("noisy channel", "blink", "loose electrode", "broadband")
_SAMPLE_COUNT = 250


def load_emg():
    with np.load(EMG_PATH) as data:
        return data["x"], data["y"]


def simulate_trials(rng, channel_count, trial_count, effect="channels", class_count=2):
    """Sample covariances of mixed sources with log-normal gains, and their labels.

    With `effect="channels"` the gains act on the channels, and each class but the first scales two
    of them by 1.25 and 0.8. With "sources" both act before the mixing. With "dense" each class
    perturbs the whole mixing matrix instead.
    """
    n, labels = channel_count, np.arange(trial_count) % class_count
    mixing = np.eye(n) + 0.5 * rng.normal(size=(n, n)) / n**0.5
    gains = np.exp(0.15 * rng.normal(size=(trial_count, n)))
    if effect == "dense":
        changes = np.eye(n) + 0.12 * rng.normal(size=(class_count, n, n)) / n**0.75
        transforms = (mixing @ changes)[labels] * gains[:, None]
    else:
        for label in range(1, class_count):
            gains[labels == label, 2 * label - 2 : 2 * label] *= [1.25, 0.8]
        transforms = mixing * (gains[:, :, None] if effect == "channels" else gains[:, None])
    # Bartlett's decomposition of a Wishart matrix.
    factors = np.tril(rng.normal(size=(trial_count, n, n)), -1)
    factors[:, range(n), range(n)] = rng.chisquare(_SAMPLE_COUNT - np.arange(n), gains.shape) ** 0.5
    factors = transforms @ factors
    return factors @ factors.mT / _SAMPLE_COUNT, labels


def add_artifacts(rng, x, kind):
    """Corrupt every matrix of the stack `x` with an artifact of `kind`, one of `ARTIFACTS`."""
    count, n, _ = x.shape
    variances = x.diagonal(0, 1, 2)
    channels = np.eye(n)[rng.integers(n, size=count)]
    strengths = rng.uniform(1, 5, (count, 1, 1))
    if kind == "noisy channel":
        return x + strengths * (variances * channels)[:, None] * np.eye(n)
    if kind == "blink":
        patterns = np.sqrt(variances) * 0.6 ** np.arange(n)
        return x + strengths * patterns[:, :, None] * patterns[:, None]
    if kind == "loose electrode":
        gains = 1 - 0.6 * channels
        return x * gains[:, :, None] * gains[:, None]
    return x + strengths / 2 * variances.mean(1)[:, None, None] * np.eye(n)
