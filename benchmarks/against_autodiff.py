"""Closed-form gradients against their rivals: one gradient, and a whole design."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
import rivals
from timing import seconds, table

import bregmi as bm

DRAWS, KEYS = 512, 100


def closed_form(channel, prior, target, count):
    def information(key, phi):
        model = channel.replace(phi=phi)
        return bm.mutual_information(key, model, prior, target=target, num_samples=count)

    return information


def rivals_for(channel, target):
    if isinstance(channel, bm.PoissonChannel):
        return [rivals.score_function]
    factors = (1, 4) if channel.input_noise is not None and target == "signal" else (1,)
    return [functools.partial(rivals.tuned_autodiff, noise_factor=factor) for factor in factors]


def measure(methods, channel, prior, target):
    """For each method: seconds a call, squared error, and working memory.

    Calls alternate, so that a slow moment on the machine falls on all methods alike.
    """
    keys = list(jax.random.split(problems.KEY, KEYS))

    def compile_method(method):
        def gradient(key, channel, prior):
            return jax.grad(method(channel, prior, target, DRAWS), 1)(key, channel.phi)

        return jax.jit(gradient).lower(keys[0], channel, prior).compile()

    programs = [compile_method(method) for method in methods]
    runs = [[] for _ in methods]
    for first in range(0, KEYS, 20):
        for program, calls in zip(programs, runs, strict=True):
            calls += [seconds(program, key, channel, prior) for key in keys[first : first + 20]]
    gradients = [np.array([gradient for _, gradient in calls], float) for calls in runs]
    variances = [each.var(0, ddof=1).sum() for each in gradients]
    truth = gradients[0].mean(0)
    for each, variance in zip(gradients, variances, strict=True):
        # The error is the variance only if no method is biased, so they must agree.
        assert ((each.mean(0) - truth) ** 2).sum() < 10 * (variance + variances[0]) / KEYS
    size = (truth**2).sum()
    return [
        (
            np.median([t for t, _ in calls]),
            variance / size,
            program.memory_analysis().temp_size_in_bytes,
        )
        for calls, variance, program in zip(runs, variances, programs, strict=True)
    ]


def gradient_cases(offline):
    for m, components in [(8, 3), (2, 3), (4, 3), (16, 3), (32, 3), (8, 1), (8, 5)]:
        size = f"{5 * components} × {5 * components}"
        yield f"Gaussian, {size}, m = {m}", "signal", problems.digits(offline, m, components)
    yield "Gaussian, 30, m = 8", "signal", problems.digits(offline, 8, 3, nuisance=False)
    yield "Gaussian, 15 × 15, m = 8", "class", problems.digits(offline, 8, 3)
    yield "Gaussian, 30, m = 8", "class", problems.digits(offline, 8, 3, nuisance=False)
    for target in ("signal", "class"):
        for counts in (5, 100, 2000):
            yield f"Poisson, {counts:,} counts", target, problems.spectra(offline, counts)


def gradients(offline):
    """The table, and the speed-ups by name for the picture."""
    rows, speedups = [], {}
    for name, target, (channel, prior) in gradient_cases(offline):
        ours, *others = measure([closed_form, *rivals_for(channel, target)], channel, prior, target)
        rival = min(others, key=lambda result: result[0] * result[1])
        speedup = speedups[f"{name}, {target}"] = rival[0] * rival[1] / (ours[0] * ours[1])
        cells = [
            " / ".join(f"{scale * result[field]:{style}}" for result in (ours, rival))
            for field, scale, style in [(0, 1e3, ".2f"), (1, 1, ".2g"), (2, 1e-6, ".1f")]
        ]
        rows.append([name, target, *cells, f"**{speedup:,.0f}×**"])
        if len(rows) == 1:
            rng = np.random.default_rng(0)
            printed = np.median(
                [seconds(rivals.coutts_as_printed, rng, channel, prior, DRAWS)[0] for _ in range(3)]
            )
            note = (
                f"Coutts's equations as printed, in NumPy, take {1e3 * printed:,.0f} ms on the "
                f"first row: **{printed / ours[0]:,.0f}×** our time for a call."
            )
    header = ["Problem", "Target", "ms, ours / rival", "Squared error", "Working MB", "Speed-up"]
    return f"{table(header, rows)}\n\n{note}", speedups


def ascent(method, channel, prior, draws):
    """Adam on a cosine schedule at fixed energy: one loop for every gradient."""
    floor = 0 if isinstance(channel, bm.PoissonChannel) else -np.inf
    adam, norm = optax.scale_by_adam(b1=0.8, b2=0.95), jnp.linalg.norm(channel.phi)

    def run(channel, prior, rate, steps):
        def step(i, carry):
            phi, state = carry
            key = jax.random.fold_in(problems.KEY, i)
            gradient = jax.grad(method(channel, prior, "signal", draws), 1)(key, phi)
            gradient -= phi * jnp.vdot(phi, gradient) / norm**2
            direction, state = adam.update(gradient * norm, state)
            size = rate * norm / phi.size**0.5 * (1 + jnp.cos(jnp.pi * i / steps)) / 2
            phi = jnp.maximum(phi + size * direction, floor)
            return phi * norm / jnp.linalg.norm(phi), state

        return jax.lax.fori_loop(0, steps, step, (channel.phi, adam.init(channel.phi)))[0]

    took, program = seconds(lambda: jax.jit(run).lower(channel, prior, 0.1, 1).compile())
    return took, functools.partial(program, channel, prior)


def quickest(loops, value, goal, limit=3200):
    """The fastest (seconds, draws, steps, rate) that reaches `goal`, or infinite seconds."""
    found = []
    for (draws, (_, loop)), rate in itertools.product(loops.items(), (0.1, 0.3, 1.0)):
        for steps in np.geomspace(6.25, limit, 19).round().astype(int).tolist():
            took, phi = seconds(loop, rate, steps)
            if found and took > 1.5 * min(found)[0]:
                break
            if value(phi) >= goal:
                took = np.median([seconds(loop, rate, steps)[0] for _ in range(3)])
                found.append((took, draws, steps, rate))
                break
    return min(found, default=(np.inf, draws, limit, rate))


def designs(offline):
    rows = []
    for name, (channel, prior) in [
        ("Gaussian, 15 × 15, m = 8", problems.digits(offline, 8, 3)),
        ("Poisson, 100 counts", problems.spectra(offline, 100)),
    ]:

        def value(phi, channel=channel, prior=prior):
            return float(bm.estimate(problems.KEY, channel.replace(phi=phi), prior).value)

        methods = {"closed form": closed_form, "rival": rivals_for(channel, "signal")[-1]}
        loops = {
            label: {draws: ascent(method, channel, prior, draws) for draws in (DRAWS, 128, 32)}
            for label, method in methods.items()
        }
        best = max(value(loops["closed form"][DRAWS][1](rate, 1000)) for rate in (0.1, 0.3))
        for label, by_draws in loops.items():
            took, draws, steps, rate = quickest(by_draws, value, 0.99 * best)
            compiling = by_draws[draws][0]
            rows.append([name, label, draws, steps, rate, f"{took:.3f}", f"{compiling:.1f}"])
    return table(["Problem", "Gradient", "Draws", "Steps", "Rate", "Loop, s", "Compiling, s"], rows)
