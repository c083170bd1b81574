"""Values, gradients and standard errors against exact answers."""

import jax
import numpy as np
import pytest
from reference import CASES, array, assert_within, names, over_keys, problem

import bregmi as bm

NAMES = names("discrete", "gaussian_mixture")


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_value_and_gradients(name, x64):
    with jax.enable_x64(x64):
        channel, prior, target = problem(name)

        def information(channel, key):
            return bm.mutual_information(key, channel, prior, target=target, num_samples=4096)

        gradient = jax.value_and_grad(information, allow_int=True)

        def wanted(key):
            value, slopes = gradient(channel, key)
            return value, slopes.phi, getattr(slopes, "dark_current", None)

        mean, stderr = over_keys(wanted, 64)
    assert mean[0].dtype == (np.float64 if x64 else np.float32)
    assert stderr[0] < 1e-3 * CASES[name]["mi"] + 1e-4
    rounding = 1e-8 if x64 else 1e-5
    for index, field in enumerate(["mi", "grad_phi", "grad_dark_current"]):
        if mean[index] is not None:
            assert_within(mean[index], array(CASES[name][field]), stderr[index], rounding)


def coverage(channel, prior, target, exact, num_samples):
    keys = jax.random.split(jax.random.key(1), 400)
    run = jax.jit(
        lambda keys: jax.lax.map(
            lambda key: bm.estimate(key, channel, prior, target=target, num_samples=num_samples),
            keys,
        )
    )
    results = run(keys)
    return np.mean(np.abs(np.asarray(results.value) - exact) <= 1.96 * np.asarray(results.stderr))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "closed_form" not in name])
def test_intervals_cover_95_percent(name):
    # 400 trials have a standard error of 0.011.
    assert 0.91 <= coverage(*problem(name), CASES[name]["mi"], 2048) <= 0.99


@pytest.mark.slow
@pytest.mark.parametrize("amplitude", [2.5, 3.5, 4.0, 4.5])
def test_intervals_cover_near_saturation(amplitude):
    z = np.linspace(-12, 12, 48001)
    density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    exact = np.log(2) - np.trapezoid(density * np.logaddexp(0, -2 * amplitude * (amplitude + z)), z)
    bpsk = bm.Discrete([0.5, 0.5], [[-1], [1]])
    assert coverage(bm.GaussianChannel([[amplitude]], 1), bpsk, "signal", exact, 1024) >= 0.92


@pytest.mark.parametrize("name", [name for name in NAMES if "closed_form" in name])
def test_a_formula_has_no_error(key, name):
    channel, prior, target = problem(name)
    result = bm.estimate(key, channel, prior, target=target)
    assert result.stderr == 0
    np.testing.assert_allclose(result.value, CASES[name]["mi"], rtol=1e-5)


@pytest.mark.slow
def test_coutts_theorem_1_and_remark_1(key):
    """Eq 5 as printed, and eq 6 with eq 7 and 8 as printed, for atoms in one Gaussian noise."""
    rng = np.random.default_rng(0)
    atoms, weights = rng.normal(size=(4, 3)), np.array([0.1, 0.2, 0.3, 0.4])
    phi, root = rng.normal(size=(2, 3)), rng.normal(size=(3, 3))
    gamma, mu, lam = root @ root.T / 4, rng.normal(size=3), np.diag([0.3, 0.5])
    inv = np.linalg.inv
    sigma = phi @ gamma @ phi.T + lam

    axis = np.linspace(-20, 20, 401)
    y = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    residuals = y[:, None] - (atoms + mu) @ phi.T
    joint = weights * np.exp(-(residuals @ inv(sigma) * residuals).sum(-1) / 2) + 1e-300
    joint /= joint.sum()
    x_hat = joint @ atoms / joint.sum(1, keepdims=True)
    errors = atoms - x_hat[:, None]
    E = np.einsum("yk,yki,ykj->ij", joint, errors, errors)
    theorem_1 = inv(sigma) @ phi @ E @ (np.eye(3) - phi.T @ inv(sigma) @ phi @ gamma)

    def z_given(x, y):
        return ((x + mu) @ inv(gamma) + y @ inv(lam) @ phi) @ inv(
            inv(gamma) + phi.T @ inv(lam) @ phi
        )

    shifts = z_given(atoms, y[:, None]) - z_given(x_hat, y)[:, None]
    E_zx = np.einsum("yk,yki,ykj->ij", joint, shifts, shifts)
    np.testing.assert_allclose(inv(lam) @ phi @ E_zx, theorem_1, atol=1e-9)

    prior, noise = bm.Discrete(weights, atoms), bm.GaussianMixture([1], [mu], [gamma])
    channel = bm.GaussianChannel(phi, lam, input_noise=noise)
    gradient = jax.grad(lambda p, k: bm.mutual_information(k, channel.replace(phi=p), prior))
    mean, stderr = over_keys(lambda k: gradient(channel.phi, k))
    assert_within(mean, theorem_1, stderr, 1e-5)
    for equivalent, exact in [(False, E), (True, E_zx)]:
        mean, stderr = over_keys(
            lambda k, e=equivalent: bm.mmse_matrix(k, channel, prior, equivalent=e, num_samples=999)
        )
        assert_within(mean, exact, stderr)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["signal", "class", "nuisance"])
def test_equivalent_mmse_gives_the_gradient(target):
    """Coutts et al., Theorems 2 and 3."""
    name = f"gaussian_gmm_gm_input_noise_{target}"
    channel, prior, _ = problem(name)
    left = np.linalg.inv(channel.noise_cov) @ channel.phi
    options = {"target": target, "equivalent": True, "num_samples": 2000}
    mean, stderr = over_keys(lambda k: left @ bm.mmse_matrix(k, channel, prior, **options))
    assert_within(mean, CASES[name]["grad_phi"], stderr)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gaussian_closed_form_signal", "gaussian_gmm_class"])
def test_mmse_gives_the_gradient_without_input_noise(name):
    """Wang et al., eq 8 and 10."""
    channel, prior, target = problem(name)
    left = np.linalg.inv(channel.noise_cov) @ channel.phi
    mean, stderr = over_keys(
        lambda k: left @ bm.mmse_matrix(k, channel, prior, target=target, num_samples=2000)
    )
    assert_within(mean, CASES[name]["grad_phi"], stderr, 1e-4)
