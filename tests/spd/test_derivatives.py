"""Every derivative of every public function is right, or raises with a remedy."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample import spd
from tests.support import (
    MAX_Z,
    REFERENCE,
    ROOT,
    assert_mean,
    jit_unoptimized,
    make_key,
    make_random_spd,
    mark_slow,
)

pytestmark = pytest.mark.usefixtures("unoptimized")

N = 3


def make_stack(m, x):
    """At the identity, its mean and all its matrices have repeated eigenvalues."""
    return jnp.stack([m, 2 * x, m + x, x / 3])


def make_weights(theta):
    return jnp.array([1.0, 2, 0.5, 1]) + theta[0] * jnp.arange(4)


def make_low_rank(cov):
    return spd.LowRank(jnp.diagonal(cov), cov[:, :2])


def compute_mixture_log_prob(m, x, cov, theta):
    shares = jax.nn.softmax(theta[:2])
    return spd.Mixture(shares, jnp.stack([m, 2 * m]), covs=jnp.stack([cov, 2 * cov])).log_prob(x)


# Each takes a mean, a matrix, a covariance and the parameters that moved them.
FUNCTIONS = {
    "distance": (2, lambda m, x, cov, theta: spd.distance(x, m) ** 2),
    "log_prob": (1, lambda m, x, cov, theta: spd.log_prob(x, m, 0.7 + theta[0])),
    "log_normalizer": (1, lambda m, x, cov, theta: spd.log_normalizer(N, 0.7 + theta)),
    "log_map": (2, lambda m, x, cov, theta: spd.log_map(x, m)),
    "exp_map": (1, lambda m, x, cov, theta: spd.exp_map(cov[0] * theta[0] + x[0, 1], m)),
    "wrapped_log_prob": (
        2,
        lambda m, x, cov, theta: spd.wrapped_log_prob(x, m, make_low_rank(cov)),
    ),
    "Mixture": (1, compute_mixture_log_prob),
    "sample_gaussian": (
        2,
        lambda m, x, cov, theta: js.sample_gaussian(make_key(), [m, x], 0.5, (2, 2)),
    ),
    "sample_factored": (1, lambda m, x, cov, theta: spd.sample_factored(make_key(), m, 0.5)[2]),
    "sample_wrapped": (1, lambda m, x, cov, theta: spd.sample_wrapped(make_key(), m, cov, 2)),
    "fit": (2, lambda m, x, cov, theta: spd.fit(make_stack(m, x), make_weights(theta))),
    "fit_wrapped": (
        1,
        lambda m, x, cov, theta: spd.fit_wrapped(make_stack(m, x), make_weights(theta)),
    ),
}


def make_scalar_objective(function, beta):
    """A fixed nonlinear mix of the results, as a function of a move from given matrices."""
    size = N + beta * N * (N - 1) // 2
    moves = [
        np.stack([make_random_spd(n, b, seed + 4 * k) for seed in range(4)]) / 4
        for k, (n, b) in enumerate([(N, beta), (N, beta), (size, 1)])
    ]

    def mixed(theta, starts):
        moved = (a + jnp.tensordot(theta, b, 1) for a, b in zip(starts, moves, strict=True))
        out = jnp.concatenate([x.ravel() for x in jax.tree.leaves(function(*moved, theta))])
        return jnp.sin((out.real + out.imag) / 3 + jnp.arange(len(out))).sum()

    return mixed, size


def make_test_points(beta, size):
    identity, mean = np.eye(N, dtype=complex if beta == 2 else float), make_random_spd(N, beta, 20)
    repeated = identity + np.outer(mean[0], mean[0].conj())
    return [
        (mean, make_random_spd(N, beta, 21), make_random_spd(size, 1, 22)),
        (identity, identity, np.eye(size)),
        (mean, mean, np.eye(size)),
        (mean, 2 * mean, np.eye(size)),
        (identity, repeated, np.eye(size)),
    ]


@pytest.mark.parametrize(
    "name", mark_slow(FUNCTIONS, ["wrapped_log_prob", "Mixture", "fit", "fit_wrapped"])
)
def test_first_and_second_derivatives_match_finite_differences(name, x64):
    beta, function = FUNCTIONS[name]
    mixed, size = make_scalar_objective(function, beta)
    v, step = np.array([0.6, -1.0, 0.8, 0.5]), 1e-4

    @jit_unoptimized
    def derivatives(theta, starts):
        return jax.jvp(jax.value_and_grad(partial(mixed, starts=starts)), (theta,), (v,))

    for starts in make_test_points(beta, size):
        (_, gradient), (slope, curvature) = derivatives(0 * v, starts)
        (low, low_gradient), (high, high_gradient) = (
            derivatives(s * v, starts)[0] for s in (-step, step)
        )
        np.testing.assert_allclose([slope, v @ gradient], (high - low) / (2 * step), 1e-6, 1e-7)
        np.testing.assert_allclose(
            curvature, (high_gradient - low_gradient) / (2 * step), 1e-5, 1e-6
        )


def test_derivatives_through_many_means_match_the_closed_form():
    """Several blocks of them. Scaling a mean by s scales its draws by s."""
    means = np.tile(make_random_spd(N).astype("float32"), (5500, 1, 1))

    def total(scale):
        return js.sample_gaussian(make_key(), scale**2 * means, 0.3).mean(0).sum()

    (value, slope), (_, bend) = jit_unoptimized(
        lambda s: jax.jvp(jax.value_and_grad(total), (s,), (1.0,))
    )(1.0)
    np.testing.assert_allclose([slope, bend], 2 * value, 1e-3)


def test_every_function_of_matrices_is_covered():
    others = {"fit_mixture", "rejection_r2", "sample_r", "sampling_plan", "slice_r"}
    assert {name for name in spd.__all__ if name.islower()} == FUNCTIONS.keys() - {
        "Mixture"
    } | others


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda s: js.sample_gaussian(make_key(), np.eye(2), s), "stop_gradient.*score-function"),
        (
            lambda s: spd.sample_factored(make_key(), np.eye(2), s)[0],
            "stop_gradient.*score-function",
        ),
        (lambda s: spd.sample_r(make_key(), 2, s), "stop_gradient.*score-function"),
        (jax.jit(lambda s: js.rejection_r2(make_key(), s)), "stop_gradient.*score-function"),
        (lambda s: js.slice_r(make_key(), jnp.arange(3.0), s)[0], "stop_gradient"),
        (lambda s: js.slice_r(make_key(), s * jnp.arange(3.0), 1.0)[0], "stop_gradient"),
        (
            lambda s: spd.fit_mixture(make_key(), s * jnp.ones((3, 1, 1)), 1),
            "differentiate fit_wrapped",
        ),
        (
            lambda s: spd.Mixture(s * jnp.ones(1), [np.eye(2)], [1.0]).sample(make_key())[0],
            "stop_gradient.*score-function",
        ),
    ],
)
def test_unsupported_derivative_raises(call, remedy, differentiate):
    with pytest.raises(TypeError, match=remedy):
        jax.eval_shape(differentiate(lambda s: call(s).sum()), 1.0)


def test_documented_sigma_gradient_is_unbiased(x64):
    """dE[d²]/dσ = Var[d²]/σ³, which is 27.86 at n = 2 and spread 3."""
    _, sigma, _, _, _, variance = REFERENCE[(REFERENCE[:, 0] == 2) & (REFERENCE[:, 2] == 1)][4]
    manual, names = (ROOT / "docs/matrices.md").read_text(), {"js": js, "jax": jax}
    exec(re.search(r"def objective.*?(?=```)", manual, re.DOTALL)[0], names)

    def square(x):
        return (jnp.log(jnp.linalg.eigvalsh(x)) ** 2).sum()

    estimate = jit_unoptimized(jax.grad(partial(names["objective"], square, np.eye(2), count=2500)))
    estimates = [
        estimate(sigma, k) for k in np.asarray(jax.random.split(jax.random.PRNGKey(0), 400))
    ]
    assert variance / sigma**3 == pytest.approx(27.86, abs=0.05)
    assert_mean(estimates, variance / sigma**3)
    assert np.std(estimates) / 400**0.5 < 0.02 * 27.86 / MAX_Z


def test_hessian_through_scan_matches_closed_form():
    """Along t·I, the log density is −n log²t / 2σ²."""

    def total(t):
        def add(total, x):
            return total + spd.log_prob(t * x, jnp.eye(2), 1.0), None

        return jax.lax.scan(add, 0.0, jnp.stack([jnp.eye(2)] * 2))[0]

    assert jit_unoptimized(jax.hessian(total))(1.0) == pytest.approx(-4, abs=1e-4)
