"""What a fitted estimator keeps, to turn the user's measurements into answers."""

from typing import Any, NamedTuple

import numpy as np

from bregmi.learning.decoder import Decoder
from bregmi.learning.detector import BRIGHTNESS_SHAPE, Detector
from bregmi.learning.error_bars import ErrorBars
from bregmi.learning.mixtures import MixtureDecoder
from bregmi.learning.network import NetworkDecoder


class Prediction(NamedTuple):
    """Of classes or of values. Measurements y are those of the `decoder`'s design as y · `mix`."""

    mix: np.ndarray
    decoder: Decoder
    centre: np.ndarray | None = None
    unit: np.ndarray | None = None
    error_bars: ErrorBars | None = None

    def probabilities(self, y: np.ndarray) -> np.ndarray:
        return self.decoder(y @ self.mix)

    def values(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """And their standard deviations."""
        assert self.error_bars is not None and self.unit is not None
        guesses = self.decoder(y @ self.mix)
        deviations = self.error_bars(guesses, self.decoder.brightness(y @ self.mix))
        return self.centre + self.unit * guesses, self.unit * deviations


class Reconstruction(NamedTuple):
    """The `decoder` gives the scores along the leading `axes`, and the rest is linear, by `tail`.

    Attributes:
        inverse: of Φ, if measurements are exact. It restores what the decoder missed of them.
        limits: the least and greatest values that a feature can take.
    """

    mix: np.ndarray
    decoder: Decoder
    centre: np.ndarray
    axes: np.ndarray
    tail: np.ndarray
    inverse: np.ndarray | None
    limits: np.ndarray

    def __call__(self, y: np.ndarray, phi: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """The rows, from the measurements `y` by `phi` of their differences from `origin`."""
        decoder, own = self.decoder, y @ self.mix
        x = self.centre + decoder(own) @ self.axes + decoder.at_brightness(own, 1, 1) @ self.tail
        if self.inverse is not None:
            x += (y - x @ phi.T) @ self.inverse
        x = np.clip(x + origin, *self.limits)
        if decoder.detector.reads_shape:
            # The posterior mean of a gamma brightness, given the shape and the total count.
            counts = np.maximum((own - decoder.detector.dark_current).sum(1), 0)
            x *= ((BRIGHTNESS_SHAPE + counts) / (BRIGHTNESS_SHAPE + x @ phi.sum(0)))[:, None]
        return x


# These names, and those of their fields, are part of the format of saved estimators.
_SAVED = {
    "Decoder": Decoder,
    "Detector": Detector,
    "ErrorBars": ErrorBars,
    "MixtureDecoder": MixtureDecoder,
    "NetworkDecoder": NetworkDecoder,
    "Prediction": Prediction,
    "Reconstruction": Reconstruction,
}
_NAMES = {cls: name for name, cls in _SAVED.items()}


def as_plain(part: Any) -> Any:
    """With each record as a tuple of its name and its fields, which `bregmi.save` can hold."""
    if (name := _NAMES.get(type(part))) is not None:
        fields = vars(part) if name == "Detector" else part._asdict()
        return name, {key: as_plain(value) for key, value in fields.items()}
    return list(map(as_plain, part)) if isinstance(part, list) else part


def from_plain(part: Any) -> Any:
    if isinstance(part, tuple):
        name, fields = part
        return _SAVED[name](**{key: from_plain(value) for key, value in fields.items()})
    return list(map(from_plain, part)) if isinstance(part, list) else part
