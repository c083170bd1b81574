"""The learned decoder: two hidden layers beside a linear one, on whitened measurements."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from bregmi.core.numerics import compiled
from bregmi.learning.detector import Detector

_WIDTH = 96  # 64 lost up to two points on Indian Pines, and a step costs its square
_BLOCK = 256  # rows decoded at once, so that any number of them compiles one program


def initial_layers(rng: np.random.Generator, inputs: int, outputs: int) -> dict[str, np.ndarray]:
    """He's initialisation, with no output at first."""
    layers = {
        "first": rng.normal(0, (2 / inputs) ** 0.5, (inputs, _WIDTH)),
        "first_bias": rng.normal(0, 0.3, _WIDTH),
        "second": rng.normal(0, (2 / _WIDTH) ** 0.5, (_WIDTH, _WIDTH)),
        "second_bias": rng.normal(0, 0.3, _WIDTH),
        "output": np.zeros((_WIDTH, outputs)),
        "linear": np.zeros((inputs, outputs)),
        "bias": np.zeros(outputs),
    }
    return {name: np.float32(array) for name, array in layers.items()}  # type: ignore[misc]


def forward(layers: dict[str, Any], z: Any) -> Array:
    hidden = jax.nn.relu(z @ layers["first"] + layers["first_bias"])
    hidden = jax.nn.relu(hidden @ layers["second"] + layers["second_bias"])
    return hidden @ layers["output"] + z @ layers["linear"] + layers["bias"]


class NetworkDecoder(NamedTuple):
    """Logits, or values in `unit`s, from a detector's features less `centre`, times `whitener`."""

    layers: dict[str, np.ndarray]
    centre: np.ndarray
    whitener: np.ndarray
    unit: float

    def __call__(self, detector: Detector, y: np.ndarray) -> np.ndarray:
        z = (detector.features(y) - self.centre) @ self.whitener
        blocks = np.pad(np.float32(z), ((0, -len(z) % _BLOCK), (0, 0))).reshape(
            -1, _BLOCK, z.shape[1]
        )
        outputs = [_forward(self.layers, block) for block in blocks]
        return self.unit * np.concatenate(outputs, dtype=float)[: len(y)]


_forward = compiled()(forward)
