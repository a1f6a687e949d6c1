"""A Flax NNX classifier on the digits data: the posterior's calibration beside a point estimate's.

python -m examples.flax_digits
"""

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxsample as js


def report(name, probabilities, labels):
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == labels
    bins = np.minimum(confidence * 10, 9).astype(int)
    calibration_error = abs(np.bincount(bins, is_right - confidence)).sum() / len(labels)
    log_loss = -np.log(probabilities[np.arange(len(labels)), labels]).mean()
    print(
        f"{name}: accuracy {is_right.mean():.3f}, log loss {log_loss:.3f}, "
        f"calibration error {calibration_error:.3f}"
    )


def main(**options):
    x, y = load_digits(return_X_y=True)
    train, test = (x[:1200] / 16, y[:1200]), (x[1200:] / 16, y[1200:])
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 10, rngs=rngs))
    graph, params = nnx.split(model)

    def loss(params, example):
        logits = nnx.merge(graph, params)(example[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, example[1])

    def probabilities(params):
        return jax.nn.softmax(nnx.merge(graph, params)(test[0]))

    optimizer = optax.adam(1e-2)

    def train_step(_, carry):
        gradient = jax.grad(lambda p: jax.vmap(loss, (None, 0))(p, train).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return optax.apply_updates(carry[0], updates), state

    fitted, _ = jax.lax.fori_loop(0, 1000, train_step, (params, optimizer.init(params)))
    report("Point estimate", np.asarray(probabilities(fitted)), test[1])

    result = js.sample_posterior(
        jax.random.key(0),
        loss,
        params,
        train,
        log_prior=js.posterior.gaussian_prior(1),
        transform=probabilities,
        **options,
    )
    print(result)
    report("Posterior", result.draws.mean((0, 1)), test[1])


if __name__ == "__main__":
    main()
