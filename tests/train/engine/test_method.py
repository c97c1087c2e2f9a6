"""Augmentation, losses, warm-up, dropout, and more epochs for a finished run."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.optim.optimizer import register_optimizer_step_pre_hook

from foveal.runtime.devices import CPU
from foveal.runtime.errors import FovealError
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.state import TrainState
from foveal.train.cli import main
from foveal.train.data.augmentation import ORIGINAL, Variant, variants_for
from foveal.train.data.feature_cache import CachedFeatureLoader
from foveal.train.data.loader import Loader
from foveal.train.data.sampler import sample_epoch
from foveal.train.engine import losses, trainer
from foveal.train.engine.train_step import TrainStep
from foveal.train.evaluation.predictions import predict
from foveal.train.models import get_model
from foveal.train.models.base import HeadData
from foveal.train.models.ridge.fit import fit_head
from foveal.train.models.ridge.regression import fit_ridge
from foveal.train.runs.launch import train
from foveal.train.runs.plan import RunPlan
from foveal.train.settings import Settings
from tests.own_code import as_a_new_process
from tests.samples import contents
from tests.train import toy

TOY, FROZEN, TWO_PHASES = (
    Settings(f"{toy.__name__}:{name}", batch_size=5) for name in ("Toy", "Frozen", "TwoPhases")
)
STEPS_PER_EPOCH = 3
EVERY_OPTION = {"augment": ("flip", "crop"), "loss": "rank", "warmup_steps": 2, "dropout": 0.3}


@pytest.fixture(autouse=True)
def own_code():
    with as_a_new_process():
        yield


@pytest.fixture
def fit(store, tmp_path):
    """Trains into a subfolder, and gives its last checkpoint."""

    def last_checkpoint(settings, name="run", **options):
        train(store, settings, tmp_path / name, device="cpu", **options)
        return Checkpoint.load(tmp_path / name / "last.pt")

    return last_checkpoint


@pytest.fixture
def rates():
    """The learning rate of each step."""
    seen = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: seen.append(float(optimizer.param_groups[0]["lr"]))
    ):
        yield seen


@contextmanager
def stopped_after(steps):
    remaining, run = iter(range(steps)), TrainStep.run

    def run_or_stop(*arguments):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return run(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainStep, "run", run_or_stop)
        yield


def epochs_of(checkpoint):
    return [(epoch.phase, epoch.number) for epoch in checkpoint.train_state().epochs]


@pytest.mark.parametrize("settings", [TOY, FROZEN], ids=["unfrozen", "frozen"])
def test_each_option_changes_the_weights(fit, settings):
    changes = [{}, {"augment": ("flip",)}, {"augment": ("crop",)}, {"warmup_steps": 3}]
    changes += [{"loss": "mse"}, {"loss": "rank"}, {"loss": "cross-entropy"}, {"dropout": 0.5}]
    digests = [fit(replace(settings, **one), str(n)).digest() for n, one in enumerate(changes)]
    assert len(set(digests)) == len(changes)
    assert fit(replace(settings, loss="emd", dropout=0.0), "0").digest() == digests[0]


@pytest.mark.parametrize("steps", [4, 7], ids=["frozen", "unfrozen"])
def test_a_resume_draws_the_same_variants_and_dropout(fit, steps):
    settings = replace(TWO_PHASES, **EVERY_OPTION)
    with stopped_after(steps):
        fit(settings, save_seconds=0)
    assert fit(replace(settings, augment=("crop", "flip"))).digest() == fit(settings, "b").digest()


def test_validation_sees_no_augmentation_and_no_dropout(store, fit, tmp_path):
    last = fit(replace(TWO_PHASES, **EVERY_OPTION))
    evaluated = predict(tmp_path / "run/last.pt", store, ["val"], "cpu").outcomes.predicted
    reader, model = store.reader(["resized"]), last.model(CPU)
    rows = [row for row, split in enumerate(reader.labels.splits) if split == "val"]
    images = torch.tensor(np.stack([reader.read("resized", row) for row in rows]))
    plain = model.predict([[model.features(0, images)]]).detach().numpy() @ np.arange(1, 6)
    np.testing.assert_allclose([evaluated, last.validation_scores], [plain, plain], atol=1e-5)


def test_cached_features_are_those_of_the_variant_that_a_step_draws(store, tmp_path):
    reader, rows = store.reader(["resized"]), np.arange(20)
    source = Loader(toy.Toy(TOY, 5), reader, CPU)
    variants = variants_for(["flip", "crop"], frozen=True)
    steps = sample_epoch(rows, toy.Toy.columns, 20, np.random.default_rng(0), variants)
    assert len(set(steps[0].variants)) > 3
    cached = CachedFeatureLoader(source, rows, tmp_path)
    cached.add(rows, variants)
    ([images],), ([features],) = source.train_batches(steps), cached.train_batches(steps)
    torch.testing.assert_close(features, source.model.features(0, images), atol=0.02, rtol=0)
    before = contents(tmp_path)
    CachedFeatureLoader(source, rows, tmp_path).add(rows, variants)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("side", [64, 336])
def test_a_flip_is_horizontal_and_a_crop_keeps_most_of_the_view(side):
    ramp = np.linspace(0, 255, side).astype(np.uint8)
    image = np.stack([*np.meshgrid(ramp, ramp), np.zeros((side, side), np.uint8)], axis=2)
    assert (Variant(flipped=True).apply(image, "0a") == np.fliplr(image)).all()
    crops = [Variant(framing).apply(image, photo) for framing in (1, 2) for photo in ("0a", "0b")]
    assert len({crop.tobytes() for crop in [ORIGINAL.apply(image, "0a"), *crops]}) == 5
    for crop in crops:
        assert crop.shape == image.shape and np.ptp(crop[..., :2], axis=(0, 1)).min() > 0.85 * 255


def test_a_ridge_head_learns_from_variants_that_never_validate_each_other(store):
    plan = RunPlan.create(store, replace(TOY, loss="emd"), "cpu")
    labels = replace(plan.data.labels, groups=plan.data.labels.ids)
    noise = np.random.default_rng(0).normal(size=(20, 50))

    def fitted(features):
        data = HeadData(features, labels, plan.card.task.targets(labels), np.zeros(20, bool))
        return fit_head(data, [50], None, fit_ridge)

    _, held_out = fitted(np.concatenate([noise, noise]))
    assert np.corrcoef(plan.card.task.scores(held_out), labels.scores)[0, 1] < 0.7
    # A feature that a flip reverses earns no weight.
    noise[:, 0] = labels.scores - labels.scores.mean()
    flipped = noise * np.r_[-1, np.ones(49)]
    plain, both = (fitted(x)[0]["head.0.weight"][0, 0] for x in (noise, np.r_[noise, flipped]))
    assert abs(both) < 0.01 * plain


@pytest.mark.slow
def test_augmentation_reaches_siglips_ridge_head(fit):
    settings = Settings("siglip", "vit_small_patch14_dinov2")
    plain, flipped = fit(settings), fit(replace(settings, augment=("flip",)), "flipped")
    assert not plain.weights["head.0.weight"].allclose(flipped.weights["head.0.weight"])
    assert len(plain.validation_scores) == len(flipped.validation_scores)


def test_the_squared_error_is_of_the_mean_rating():
    logits, targets = torch.tensor([[0.5, 0, 0, 0, 0.5]]).log(), torch.eye(5)[[3]]
    assert losses.squared_error(logits, targets).item() == pytest.approx(0.25**2)


def test_the_ranking_term_punishes_a_wrong_order_and_ignores_ties():
    def term(predicted, actual):
        logits, targets = 20 * torch.eye(5)[predicted], torch.eye(5)[actual]
        return (losses.rank(logits, targets) - losses.emd(logits, targets)).tolist()

    assert term([0, 4], [1, 2]) == pytest.approx([0, 0], abs=1e-6)
    assert term([4, 0], [1, 2]) == pytest.approx([1, 1], abs=1e-6)
    assert term([4, 0], [2, 2]) == [0, 0] and term([4], [2]) == [0]


def test_warm_up_raises_the_rate_in_each_phase(fit, rates, capsys):
    fit(replace(TWO_PHASES, warmup_steps=4, head_lr=0.24, lr=0.12))
    assert rates == pytest.approx([0.06, 0.1, 0.12, 0.12, 0.08, 0.04, 0.03, 0.04, 0.03])
    assert capsys.readouterr().err.count("ends before its warm-up") == 1


@pytest.mark.parametrize("name", ["ffven", "single-column"])
def test_dropout_is_off_by_default_and_lies_on_the_heads_path(name):
    model = get_model(name)(Settings(name, "alexnet" if "column" in name else None), 2)
    features = [torch.randn(2, 256 if "column" in name else 768 * 49)]
    assert model(features).equal(model(features))
    for layer in model.dropout_layers():
        layer.p = 0.5
    assert not model(features).equal(model(features))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (replace(TOY, augment=("blur",)), "augmentation 'blur'.*flip, crop"),
        (replace(TOY, loss="huber"), "loss 'huber'.*emd, mse, rank"),
        (replace(TOY, loss="rank", batch_size=1), "Raise --batch-size"),
        (replace(TOY, loss=f"{toy.__name__}:for_each_rating"), r"trial batch.*failed.*\(N,\)"),
        (replace(TOY, loss=f"{toy.__name__}:without_gradient"), "has a gradient"),
        (Settings("siglip", dropout=0.1), "siglip has no dropout"),
        (Settings("siglip", loss="rank"), "ridge regression, which takes no --loss"),
        (Settings("siglip", warmup_steps=5), "takes no --warmup-steps"),
    ],
)
def test_an_option_that_cannot_work_is_refused_before_training(fit, tmp_path, settings, message):
    with pytest.raises(FovealError, match=message):
        fit(settings)
    assert not list(tmp_path.iterdir())


def test_a_run_with_a_users_loss_needs_that_code_only_to_train(store, fit, tmp_path):
    (tmp_path / "own_loss.py").write_text(f"from {toy.__name__} import absolute\n")
    words = ["run", "--shards", store.folder, "--out", tmp_path / "own", "--model", TOY.model]
    words += ["--batch-size=5", "--device=cpu", "--loss", f"{tmp_path}/own_loss.py:absolute"]
    assert CliRunner().invoke(main, list(map(str, words))).exit_code == 0
    del sys.modules["own_loss"]
    (tmp_path / "own_loss.py").unlink()
    own = Checkpoint.load(tmp_path / "own")
    assert own.card.settings.loss == "own_loss:absolute" and own.digest() != fit(TOY).digest()
    assert predict(tmp_path / "own", store, ["train"], "cpu").outcomes.metrics()["srcc"] > 0.5
    assert fit(TOY, "next", init=own).card.settings.loss == "emd"


@pytest.mark.parametrize(("lr", "warns"), [(1e-9, True), (0.05, False)])
def test_a_run_says_when_it_does_not_beat_a_constant_answer(fit, capsys, lr, warns):
    fit(replace(TOY, lr=lr, epochs=4))
    assert ("does not beat a constant answer" in capsys.readouterr().err) == warns


def test_more_epochs_give_the_weights_of_a_run_that_had_them_all_along(fit, rates):
    settings = replace(TOY, **EVERY_OPTION)
    fit(settings)
    longer = fit(replace(settings, epochs=4))
    assert len(rates) == 4 * STEPS_PER_EPOCH
    whole = fit(replace(settings, epochs=4), "whole")
    assert (longer.digest(), longer.train_state()) == (whole.digest(), whole.train_state())
    with pytest.raises(FovealError, match="holds a run with --epochs 4"):
        fit(settings)


def test_more_epochs_go_to_the_last_phase_at_the_rate_of_its_longer_schedule(fit, rates, capsys):
    settings = replace(TWO_PHASES, lr=0.09)
    fit(settings)
    with pytest.raises(FovealError, match="holds a run with --head-epochs 2"):
        fit(replace(settings, epochs=1))
    rates.clear()
    longer = fit(replace(settings, epochs=3))
    assert "Only its fine-tune phase grows, from 1 to 3 epochs" in capsys.readouterr().err
    assert rates == pytest.approx([0.06, 0.05, 0.04, 0.03, 0.02, 0.01])
    assert epochs_of(longer) == [("head", 1), ("head", 2), *(("fine-tune", n) for n in (1, 2, 3))]
    assert (longer.card.settings.head_epochs, longer.card.settings.epochs) == (2, 3)
    for same in replace(settings, epochs=3), longer.card.settings:
        fit(same)
        assert "already finished" in capsys.readouterr().err
    assert epochs_of(fit(replace(settings, epochs=3), overwrite=True))[2] == ("head", 3)


@pytest.mark.parametrize("settings", [FROZEN, TWO_PHASES], ids=["frozen", "two-phases"])
@pytest.mark.parametrize("steps", [0, 4])
def test_stopping_the_added_epochs_loses_nothing(fit, tmp_path, settings, steps):
    longer = replace(settings, epochs=4)
    finished = fit(settings).digest()
    with stopped_after(steps):
        fit(longer, save_seconds=0)
    assert Checkpoint.load(tmp_path / "run").digest() == finished
    fit(settings, "unbroken")
    assert fit(longer).digest() == fit(longer, "unbroken").digest() != finished


def test_a_kill_between_the_summary_and_the_checkpoint_still_resumes(fit, tmp_path):
    fit(TOY)
    finished = (tmp_path / "run/last.pt").read_bytes()
    longer = fit(replace(TOY, epochs=3))
    (tmp_path / "run/last.pt").write_bytes(finished)
    assert fit(replace(TOY, epochs=3)).digest() == longer.digest()


def set_srccs(monkeypatch, values):
    """Training and validation stay real. Only each epoch's SRCC is set."""
    srccs, add_epoch = iter(values), TrainState.add_epoch

    def add_with_srcc(self, epoch, *arguments, **options):
        epoch = replace(epoch, val=epoch.val | {"srcc": next(srccs)})
        return add_epoch(self, epoch, *arguments, **options)

    monkeypatch.setattr(TrainState, "add_epoch", add_with_srcc)
    monkeypatch.setattr(trainer, "MIN_VALIDATION_PHOTOS", 4)


def test_the_weights_of_an_earlier_epoch_that_validates_best_are_kept(
    fit, store, tmp_path, monkeypatch
):
    second = fit(TOY, "two epochs")
    set_srccs(monkeypatch, [0.2, 0.9, 0.5])
    last = fit(replace(TOY, epochs=3))
    assert last.train_state().best == 1
    assert Checkpoint.load(tmp_path / "run").digest() == second.digest() != last.digest()
    predicted = predict(tmp_path / "run", store, ["val"], "cpu").outcomes.predicted.tolist()
    assert predicted == pytest.approx(second.validation_scores)
    assert predicted != pytest.approx(last.validation_scores)


def test_added_epochs_that_validate_worse_leave_the_best_checkpoint(fit, tmp_path, monkeypatch):
    set_srccs(monkeypatch, [0.2, 0.9, 0.5])
    best = fit(TOY).digest()
    assert fit(replace(TOY, epochs=3)).digest() != best
    assert Checkpoint.load(tmp_path / "run").digest() == best


def test_more_epochs_are_refused_where_they_cannot_continue_the_run(fit, tmp_path):
    fit(TOY)
    fit(replace(TOY, max_steps=4), "capped")
    (tmp_path / "run/last.pt").unlink()
    before = contents(tmp_path)
    for settings, name, message in (
        (replace(TOY, epochs=3, augment=("flip",)), "run", r"a run with no --augment\."),
        (replace(TOY, epochs=3), "run", r"no last\.pt to extend"),
        (replace(TOY, epochs=3, max_steps=4), "capped", "would add nothing"),
    ):
        with pytest.raises(FovealError, match=message):
            fit(settings, name)
    assert contents(tmp_path) == before


def test_each_run_of_a_series_can_be_given_more_epochs(store, tmp_path):
    words = ["run", f"--shards={store.folder}", f"--out={tmp_path}", f"--model={TOY.model}"]
    for epochs in 1, 2:
        result = CliRunner().invoke(main, [*words, "--seeds=0,1", f"--epochs={epochs}"])
        assert result.exit_code == 0, result.output
    summaries = [json.loads(file.read_text()) for file in tmp_path.glob("*/run.json")]
    assert [len(summary["progress"]["epochs"]) for summary in summaries] == [2, 2]


@pytest.mark.slow
def test_ffven_takes_larger_views_and_refuses_smaller_ones():
    model = get_model("ffven")(Settings(input_size=336), 5)
    assert model([model.features(0, torch.zeros(1, 336, 336, 3))]).shape == (1, 5)
    with pytest.raises(FovealError, match="at least 224 px"):
        get_model("ffven")(Settings(input_size=128), 5)
