import pytest
from PIL import Image

from foveal.train.checkpoints.state import Epoch, TrainState
from foveal.train.engine.curves import draw_curves, plot_curves


@pytest.fixture(scope="module")
def unrendered_figures():
    """Replaces the suite's fixture, so that these tests render."""


def state_of(epochs, metric="srcc", needs_both=False):
    """`epochs` hold each one's phase, SRCC, validation loss and whether it is settled."""
    state = TrainState()
    for step, (phase, srcc, loss, settled) in enumerate(epochs, 1):
        number = 1 + sum(epoch.phase == phase for epoch in state.epochs)
        cross_val = {"srcc": 0.5} if needs_both and step == 1 else None
        epoch = Epoch(phase, number, step, 0.2, loss, {"srcc": srcc}, settled, cross_val)
        state.add_epoch(epoch, metric, needs_both=needs_both)
    return state


def test_phases_are_named_and_epochs_that_cannot_win_are_hollow():
    epochs = [("head", 0.9, 0.1, False), ("head", 0.5, 0.1, True), ("fine-tune", 0.6, 0.1, True)]
    figure = draw_curves(state_of(epochs), "srcc")
    for axes in figure.axes:
        assert [text.get_text() for text in axes.texts] == ["head", "fine-tune"]
    _, hollow, star = figure.axes[1].lines
    assert (hollow.get_xydata().tolist(), star.get_xydata().tolist()) == ([[1, 0.9]], [[3, 0.6]])
    assert "epoch 3 (fine-tune 1), with SRCC 0.600. Hollow" in figure.get_suptitle()


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (
            state_of([("all", 0.5, 0.1, True), ("all", 0.4, 0.1, True)]),
            "epoch 1, with SRCC 0.500, the highest on validation.",
        ),
        (state_of([("all", 0.5, 0.1, True), ("all", 0.4, 0.1, True)], None), "too few validation"),
        (state_of([("a", 0.5, 0.1, True), ("b", 0.6, 0.2, True)], needs_both=True), "the loss"),
        (state_of([("all", None, None, True)], None), "no SRCC"),
    ],
)
def test_the_caption_says_why_an_epoch_is_the_best(state, reason, tmp_path):
    assert reason in draw_curves(state, "srcc").get_suptitle()
    plot_curves(state, "srcc", tmp_path / "curves.png")
    assert Image.open(tmp_path / "curves.png").size == (1100, 440)
