"""Clipped Gaussian light in one or two rows, on dense grids in float64 NumPy."""

import numpy as np
from scipy import special, stats


def reading_table(rates, read_noise, full_well):
    """Readings on a grid, and the probability of each cell given each of `rates`."""
    top = rates.max() + 7 * rates.max() ** 0.5 + 8
    bottom = max(rates.min() - 7 * rates.min() ** 0.5 - 8, 0)
    counts = np.arange(np.floor(bottom), top)
    if rates.min() > 2000:  # the law is smooth, so every few counts are enough
        counts = counts[:: int(rates.min() ** 0.5 / 2)]
    table = stats.poisson.pmf(counts, rates[:, None])
    if read_noise is not None and rates.min() <= 2000:  # above, it is under 0.2% of the variance
        held = counts if full_well is None else np.minimum(counts, full_well)
        counts = np.arange(held[0] - 6 * read_noise, held[-1] + 6 * read_noise, read_noise / 1.5)
        table = table @ stats.norm.pdf(counts, held[:, None], read_noise)
    return counts, table / table.sum(1, keepdims=True)


def light_grid(low, high, points):
    """Nodes and weights of the midpoint rule, with cells that shrink towards the kink at zero."""
    if low > 0:
        return np.linspace(low, high, points), np.full(points, (high - low) / (points - 1))
    sides = [(-1, -low, points // 3), (1, high, points)]
    roots = [(sign, end, (np.arange(count) + 0.5) / count) for sign, end, count in sides]
    nodes = np.concatenate([sign * end * t**2 for sign, end, t in roots])
    return nodes, np.concatenate([2 * end * t / len(t) for _, end, t in roots])


class Reference:
    """The grids are fixed by the first model, so that differences of nearby models are smooth."""

    def __init__(self, phi, means, covs, points=300):
        centres, spreads = means @ phi.T, np.sqrt(np.einsum("in,knl,il->ki", phi, covs, phi))
        ends = zip((centres - 6 * spreads).min(0), (centres + 6 * spreads).max(0), strict=True)
        self.grids = [light_grid(low, high, points) for low, high in ends]
        self.light = np.stack(np.meshgrid(*(grid[0] for grid in self.grids), indexing="ij"), -1)

    def masses(self, phi, weights, means, covs):
        cells = np.prod(np.meshgrid(*(grid[1] for grid in self.grids), indexing="ij"), 0)
        laws = (
            stats.multivariate_normal(phi @ a, phi @ b @ phi.T)
            for a, b in zip(means, covs, strict=True)
        )
        masses = [law.pdf(self.light).reshape(cells.shape) * cells for law in laws]
        return np.stack(
            [w * each / each.sum() for w, each in zip(weights / weights.sum(), masses, strict=True)]
        )

    def information(self, phi, dark, weights, means, covs, labels, read_noise=None, full_well=None):
        """I(X;Y) and I(C;Y)."""
        joint = masses = self.masses(phi, weights, means, covs)
        noise_entropy = 0
        for row, (nodes, _) in enumerate(self.grids):
            table = reading_table(np.maximum(nodes, 0) + dark, read_noise, full_well)[1]
            marginal = np.moveaxis(masses, row + 1, 0).reshape(len(nodes), -1).sum(1)
            noise_entropy += marginal @ special.entr(table).sum(1)
            joint = np.tensordot(joint, table, (1, 0))
        classes = np.stack([joint[labels == c].sum(0).ravel() for c in np.unique(labels)])
        entropy = special.entr(classes.sum(0)).sum()
        by_class = entropy + special.entr(classes.sum(1)).sum() - special.entr(classes).sum()
        return np.array([entropy - noise_entropy, by_class])

    def slopes(self, model, name, **fixed):
        """Central differences of both informations in each entry of `model[name]`."""
        value = np.asarray(model[name], float)
        step, slopes = 1e-4 * np.abs(value).max(), []
        for unit in np.eye(value.size).reshape(-1, *value.shape):
            unit = (unit + unit.swapaxes(1, 2)) / 2 if name == "covs" else unit
            ends = [
                self.information(**model | {name: value + s * step * unit}, **fixed)
                for s in (1, -1)
            ]
            slopes.append((ends[0] - ends[1]) / (2 * step))
        return np.array(slopes).T.reshape(2, *value.shape)

    def posterior(
        self, y, phi, dark, weights, means, covs, labels, read_noise=None, full_well=None
    ):
        """The mean and covariance of X, the class probabilities and the log-evidence."""
        joint = self.masses(phi, weights, means, covs)
        for row, (nodes, _) in enumerate(self.grids):
            rates = np.maximum(nodes, 0)[:, None] + dark
            if read_noise is None:
                likelihood = stats.poisson.pmf(y[row], rates[:, 0])
            else:
                counts = np.arange(2 * rates.max() + 50)
                readings = stats.norm.pdf(
                    y[row], np.minimum(counts, full_well or np.inf), read_noise
                )
                likelihood = stats.poisson.pmf(counts, rates) @ readings
            joint = np.moveaxis(np.moveaxis(joint, row + 1, -1) * likelihood, -1, row + 1)
        probs = joint.reshape(len(joint), -1) / joint.sum()
        gains = covs @ phi.T @ np.linalg.inv(phi @ covs @ phi.T)
        offsets = self.light.reshape(-1, len(phi)) - (means @ phi.T)[:, None]
        x = means[:, None] + offsets @ gains.swapaxes(1, 2)
        mean = np.einsum("ks,ksn->n", probs, x)
        spread = np.einsum("ks,ksi,ksj->ij", probs, x - mean, x - mean)
        spread += np.tensordot(probs.sum(1), covs - gains @ phi @ covs, 1)
        return mean, spread, np.bincount(labels, probs.sum(1)), np.log(joint.sum())
