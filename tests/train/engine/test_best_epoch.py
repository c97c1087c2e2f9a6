import pytest

from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.engine import trainer
from foveal.train.evaluation.predictions import predict
from foveal.train.runs.launch import train
from foveal.train.settings import Settings


@pytest.mark.slow
def test_ffven_keeps_the_weights_of_an_earlier_epoch_that_validates_best(
    store, tmp_path, monkeypatch
):
    """Training and validation are real. Only each epoch's SRCC is set, so that the second wins."""
    srccs, heads, scores = iter([0.2, 0.9, 0.5]), [], []
    validate = trainer.Trainer._validate

    def validate_with_set_srcc(self, loader):
        loss, metrics, predicted = validate(self, loader)
        heads.append(self.model.output_layer.weight.detach().clone())
        scores.append(predicted)
        return loss, metrics | {"srcc": next(srccs)}, predicted

    monkeypatch.setattr(trainer.Trainer, "_validate", validate_with_set_srcc)
    monkeypatch.setattr(trainer, "MIN_VALIDATION_PHOTOS", 4)
    train(store, Settings("ffven", epochs=3, batch_size=4), tmp_path, device="cpu")

    best, last = (Checkpoint.load(tmp_path / name) for name in ("best.pt", "last.pt"))
    assert last.train_state().best == 1
    for checkpoint, expected in (best, [False, True, False]), (last, [False, False, True]):
        assert [checkpoint.weights["head.output.weight"].equal(head) for head in heads] == expected
    predicted = predict(tmp_path, store, ["val"], "cpu").outcomes.predicted.tolist()
    assert predicted == pytest.approx(scores[1]) and predicted != pytest.approx(scores[2])
