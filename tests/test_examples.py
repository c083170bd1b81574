"""The examples run, and show what they say they show."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def main_of(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


@pytest.mark.slow
def test_the_trained_encoder_beats_pca_on_held_out_digits():
    scores = main_of("encoder.py")(steps=300)
    nats, accuracy = scores["trained"]
    assert accuracy > 0.93 and accuracy > scores["PCA"][1] + 0.1
    assert nats > scores["PCA"][0] + 0.3


@pytest.mark.slow
def test_the_precoder_beats_water_filling_at_high_snr():
    [(plain, water_filling, designed)] = main_of("precoder.py")(decibels=[12], restarts=1)
    assert max(plain, water_filling) + 0.2 < designed <= 4
