"""The log-normal mixture of Wang et al., section VI-A: accuracy, and speed against their method.

python benchmarks/continuous.py accuracy    # values and gradients beside independent references
python benchmarks/continuous.py high        # past the log(draws) nats that prior draws can show
python benchmarks/continuous.py broad       # the default gradient where it must anneal
python benchmarks/continuous.py speed       # one gradient, ours and the paper's
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import first_and_later, table

import bregmi as bm

# The s.d. of A's entries, the rows, and the mean count of a row.
CASES = [(0.04, 10, 1), (0.04, 5, 40), (0.2, 4, 3)]
HARD, BRIGHT = (0.2, 10, 40), (0.04, 20, 1000)
WEIGHTS, MEANS = np.array([0.5, 0.3, 0.2]), np.outer([-1.0, 0, 1], np.ones(100))
KEY = jax.random.key(0)


def problem(deviation, rows, counts):
    rng = np.random.default_rng(0)
    A = deviation * rng.normal(size=(100, 50))
    cov = A @ A.T + 0.01 * np.eye(100)
    phi = rng.gamma(0.1, 10, (rows, 100))
    phi *= counts / (phi @ (WEIGHTS @ np.exp(MEANS + np.diag(cov) / 2))).mean()
    return phi, cov, bm.LogNormalMixture(WEIGHTS, MEANS, np.stack([cov] * 3))


def signals(rng, cov, count):
    components = np.searchsorted(np.cumsum(WEIGHTS), (np.arange(count) + 0.5) / count)
    return np.exp(MEANS[components] + rng.normal(size=(count, 100)) @ np.linalg.cholesky(cov).T)


def brute_force(phi, cov, rounds=12, atoms=2**15, draws=2**10):
    """NumPy alone: the value and Bregman gradient of each round, from many prior draws."""
    rng, values, gradients = np.random.default_rng(1), [], []
    for _ in range(rounds):
        x = signals(rng, cov, atoms)
        rates = (x @ phi.T).astype(np.float32)
        logs, totals, pulls, value = np.log(rates), rates.sum(1), np.zeros_like(rates), 0.0
        for own in np.arange(0, atoms, atoms // draws).reshape(-1, 64):
            y = rng.poisson(rates[own]).astype(np.float32)
            scores = y @ logs.T - totals
            scores -= scores.max(1, keepdims=True)
            probs = np.exp(np.maximum(scores, -50))
            sums = probs.sum(1, keepdims=True)
            probs /= sums
            value += np.vdot(probs, scores) - np.log(sums / atoms).sum()
            pulls += probs.sum(0)[:, None] * logs - probs.T @ np.log(probs @ rates)
        values.append(value / draws)
        gradients.append(pulls.T @ x / draws)
    return np.array(values), np.array(gradients)


def gaussian_limit(phi, cov):
    """Root counts have nearly Gaussian noise; the root rates of a component are nearly Gaussian."""
    groups = np.split(
        2 * np.sqrt(signals(np.random.default_rng(1), cov, 50_000) @ phi.T), [25_000, 40_000]
    )
    roots = bm.GaussianMixture(WEIGHTS, [g.mean(0) for g in groups], [np.cov(g.T) for g in groups])
    return bm.mutual_information(KEY, bm.GaussianChannel(np.eye(len(phi)), 1.0), roots)


@functools.partial(jax.jit, static_argnames="method")
def ours(key, phi, prior, method="auto"):
    def value(phi):
        channel = bm.PoissonChannel(phi)
        return bm.mutual_information(key, channel, prior, num_samples=512, method=method)

    return jax.value_and_grad(value)(phi)


@jax.jit
def papers(key, phi, prior):
    """Eq 13 from 512 draws, with six Gauss-Newton steps on an analytic Hessian for each fit.

    This is leaner than `method="wang"`, which differentiates a numpyro model and checks each fit.
    """
    precision = jnp.linalg.inv(prior.covs[0])

    def fit(mean, y):
        def step(state, _):
            z = state[0]
            slopes = phi * jnp.exp(z)
            rates = slopes.sum(1)
            curvature = precision + (slopes.T * jnp.maximum(y, rates) / rates**2) @ slopes
            root = jnp.linalg.cholesky(curvature)
            force = (y / rates - 1) @ slopes - precision @ (z - mean)
            return (z + jax.scipy.linalg.cho_solve((root, True), force), jnp.diag(root)), None

        (z, pivots), _ = jax.lax.scan(step, (mean, mean), length=6)
        rates, offset = phi @ jnp.exp(z), z - mean
        evidence = y @ jnp.log(rates) - rates.sum() - offset @ precision @ offset / 2
        return jnp.exp(z), evidence - jnp.log(pivots).sum()

    def posterior_mean(y):
        modes, evidence = jax.vmap(fit, (0, None))(prior.means, y)
        return jax.nn.softmax(evidence + jnp.log(prior.weights)) @ modes

    draws = bm.simulate(key, bm.PoissonChannel(phi), prior, num_samples=512)
    fitted = jax.lax.map(posterior_mean, draws.y, batch_size=16)
    return (jnp.log(phi @ draws.x.T) @ draws.x - jnp.log(phi @ fitted.T) @ fitted) / 512


def relative(difference, reference):
    return np.linalg.norm(difference) / np.linalg.norm(reference)


def repeated(function, count, *args):
    return [function(jax.random.key(i), *args) for i in range(count)]


def accuracy():
    rows = []
    for case in CASES:
        phi, cov, prior = problem(*case)
        exact, slopes = brute_force(phi, cov)
        values, gradients = map(np.array, zip(*repeated(ours, 128, phi, prior), strict=True))
        slope = slopes.mean(0)
        noise = np.sqrt(sum(g.var(0, ddof=1) / len(g) for g in (slopes, gradients)))
        rows.append(
            [
                case,
                *(f"{v.mean():.3f} ± {v.std(ddof=1) / len(v) ** 0.5:.3f}" for v in (values, exact)),
                f"{relative(gradients.mean(0) - slope, slope):.1%}",
                f"{relative(noise, slope):.1%}",
            ]
        )
    header = ["Case", "Value", "Reference", "Gradient's distance", "Distance from noise alone"]
    print(table(header, rows))


def high_information():
    rows = []
    for case in (HARD, BRIGHT):
        phi, cov, prior = problem(*case)
        e = bm.estimate(
            KEY, bm.PoissonChannel(phi), prior, num_samples=16384 if case == HARD else 1024
        )
        limit = f"{gaussian_limit(phi, cov):.2f}" if case == BRIGHT else ""
        rows.append(
            [case, f"{e.value:.2f} ± {e.stderr:.2f}", f"{e.lower:.2f} to {e.upper:.2f}", limit]
        )
    print(table(["Case", "Value", "Bounds", "Gaussian limit"], rows))


def broad():
    """The default against long annealing of every draw, which also gives the direction."""
    phi, _, prior = problem(*HARD)
    slow = functools.partial(ours, method="annealed")
    guide, *reference = (slow(jax.random.key(1000 + i), phi, prior) for i in range(6))
    rows = []
    for name, runs in {"default": repeated(ours, 24, phi, prior), "annealed": reference}.items():
        figures = [[v, np.vdot(g, phi), np.vdot(g, guide[1])] for v, g in runs]
        means, errors = np.mean(figures, 0), np.std(figures, 0, ddof=1) / len(runs) ** 0.5
        rows.append([name, *(f"{m:.2f} ± {e:.2f}" for m, e in zip(means, errors, strict=True))])
    print(table(["Method", "Value", "Slope along Φ", "Slope along the gradient"], rows))


def speed():
    rows = []
    for case in CASES:
        phi, cov, prior = problem(*case)
        slope, row, times = brute_force(phi, cov, rounds=6)[1].mean(0), [case], []
        for function in (lambda *args: ours(*args)[1], papers):
            times.append(first_and_later(lambda f=function, a=(phi, prior): f(KEY, *a), 3)[1])
            errors = [relative(g - slope, slope) for g in repeated(function, 2, phi, prior)]
            row += [f"{1000 * times[-1]:.1f}", f"{np.mean(errors):.0%}"]
        rows.append([*row, f"{times[1] / times[0]:.0f}×"])
    print(table(["Case", "Ours, ms", "Error", "Paper's, ms", "Error", "Speed-up"], rows))


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "high": high_information, "broad": broad, "speed": speed}
    for name in sys.argv[1:] or ["speed"]:
        parts[name]()
