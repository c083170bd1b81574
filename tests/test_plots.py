import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import bregmi as bm
from bregmi import plots

PHI = np.random.default_rng(0).normal(size=(3, 12))


def estimate(value, stderr=0.1, slack=0.0):
    return bm.Estimate(*np.array([value, stderr, value - slack, value + slack]))


def test_spectra_show_each_row_in_order_of_x_on_one_scale():
    figure = plots.rows(bm.GaussianChannel(PHI, 1.0), x=np.arange(12)[::-1])
    for axes, row in zip(figure.axes, PHI, strict=True):
        np.testing.assert_allclose(axes.lines[0].get_ydata(), row[::-1], rtol=1e-6)
    assert len({axes.get_ylim() for axes in figure.axes}) == 1


def test_images_are_centred_on_zero_and_keep_both_complex_parts():
    image = plots.rows(PHI, shape=(3, 4)).axes[1].images[0]
    np.testing.assert_array_equal(image.get_array(), PHI[1].reshape(3, 4))
    assert image.get_clim() == (-abs(PHI).max(), abs(PHI).max())
    image = plots.rows(1j * PHI, shape=(3, 4)).axes[0].images[0]
    np.testing.assert_array_equal(image.get_array()[:, 4:], PHI[0].reshape(3, 4))


def test_history_draws_the_objective_and_each_monitor():
    record = bm.History(np.array([0.0, 1.0, np.nan]), {"a": np.ones(3), "b": np.ones((3, 2))})
    top, bottom = plots.history(record).axes
    np.testing.assert_array_equal(top.lines[0].get_ydata(), record.objective)
    assert len(bottom.lines) == 3
    assert [text.get_text() for text in bottom.get_legend().get_texts()] == ["a", "b"]


def test_bars_cover_the_bounds_and_two_standard_errors():
    axes = plots.information_curve([1, 2], [estimate(1.0), estimate(2.0, slack=0.5)]).axes[0]
    bars = np.array(axes.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(bars, [[0.8, 1.2], [1.3, 2.7]])


def test_tradeoff_puts_the_leak_on_the_horizontal_axis():
    axes = plots.tradeoff([3, 2], [estimate(1.0), estimate(0.5)], betas=[0, 10]).axes[0]
    np.testing.assert_array_equal(axes.lines[0].get_xydata(), [[1, 3], [0.5, 2]])
    assert [text.get_text() for text in axes.texts] == ["β = 0", "β = 10"]


@pytest.mark.parametrize("text", [r"$\nosuch{$ cost", "_from $5 to $6"])
def test_users_text_is_drawn_as_typed(text):
    figures = {
        3: plots.rows(PHI[:1], labels=[text], xlabel=text, title=text),
        1: plots.rows(PHI[:1], labels=[text], shape=(3, 4)),
        2: plots.history({text: [1, 2]}, ylabel=text),
        4: plots.tradeoff({text: [1]}, {text: [1]}, xlabel=text, ylabel=text, title=text),
    }
    for count, figure in figures.items():
        drawing = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(drawing, format="svg")
        assert drawing.getvalue().count(f">{text}</text>") == count


def test_drawing_into_a_subfigure():
    whole = Figure()
    left, right = whole.subfigures(1, 2)
    plots.rows(PHI, figure=left)
    plots.information_curve([1, 2], {"a": [1, 2]}, errors={"a": [0.1, 0.1]}, figure=right)
    assert len(whole.axes) == 4


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.rows(PHI, shape=(5, 5)), "12 pixels"),
        (lambda: plots.rows(PHI, x=[1, 2]), "x must have shape"),
        (lambda: plots.rows(PHI, labels=["a"]), "3 entries"),
        (lambda: plots.rows(PHI * np.nan), "finite"),
        (lambda: plots.rows(np.ones((257, 2))), "256"),
        (lambda: plots.information_curve([1, 2], [1.0]), "values must have shape"),
        (lambda: plots.tradeoff({"a": [1]}, {"b": [1]}), "same names"),
    ],
)
def test_bad_input_names_the_cause(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_saving_needs_no_pyplot():
    script = (
        "import sys; from bregmi import plots;"
        "assert plots.rows([[1, 2]])._repr_png_().startswith(b'\\x89PNG');"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
