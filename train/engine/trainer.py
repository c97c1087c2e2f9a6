"""The one training loop, for every model."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal.runtime.devices import backend_of
from foveal.runtime.errors import FovealError
from foveal.runtime.run_files import BEST, LAST
from foveal.runtime.terminal import progress, say, warn
from foveal.runtime.text import pluralize
from foveal.runtime.transfers import send
from foveal.shards.labels import Floats, Rows
from foveal.train import distributed
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.state import Epoch, TrainState
from foveal.train.data.augmentation import Variant, variants_for
from foveal.train.data.feature_cache import cached_features
from foveal.train.data.loader import FeatureArray, Loader
from foveal.train.data.run_data import RunData
from foveal.train.data.sampler import BatchPlan, in_twos, sample_epoch
from foveal.train.engine import losses
from foveal.train.engine.logger import Logger
from foveal.train.engine.saver import CheckpointSaver
from foveal.train.engine.train_step import TrainStep
from foveal.train.metrics import TITLES, Metrics, PhotoResults, constant_baseline
from foveal.train.models.base import HeadData
from foveal.train.schedule import PhasePlan

GPU_STEPS_PER_LOG = 20  # Reading a loss makes the host wait for the GPU.
MIN_VALIDATION_PHOTOS = 10  # With fewer, the last epoch counts as the best.
CALIBRATION_STEPS = 128
PHOTOS_PER_LOSS = 1024  # A loss on pairs takes memory as the square of this.


class Trainer:
    """Trains the model of `saver`, from the start or from its `last` checkpoint."""

    def __init__(
        self,
        saver: CheckpointSaver,
        data: RunData,
        device: torch.device,
        init: Checkpoint | None,
        last: Checkpoint | None,
    ) -> None:
        self.saver, self.data, self.device, self.init = saver, data, device, init
        self.model, card = saver.model, saver.card
        self.settings, self.task = card.settings, card.task
        self.phases = card.phases
        self.state = last.train_state() if last else TrainState()
        self.validation_scores = last.validation_scores if last else []
        self.train_rows, self.val_rows = (self.data.rows([s], self.task) for s in ("train", "val"))
        self.targets = self.task.targets(self.data.labels).astype(np.float32)
        default_loss = losses.default_loss(is_classifier=self.task.is_classifier)
        self.loss = losses.get_loss(self.settings.loss or default_loss)
        if self.task.is_classifier:
            class_shares = torch.tensor(card.mean_target, device=self.device)
            self.loss = losses.balanced(self.loss, class_shares)
        if data.labels.pairs:
            self.loss = losses.with_pairs(
                self.loss,
                is_classifier=self.task.is_classifier,
                has_scores=bool(self.targets.any()),
            )
        if self.settings.dropout is not None:
            for layer in self.model.dropout_layers():
                layer.p = self.settings.dropout
        epoch_size = len(self._examples(self.train_rows)[0])
        self.batch_size = min(self.settings.batch_size, epoch_size)
        self.steps_per_epoch = math.ceil(epoch_size / self.batch_size)
        if self.state.finished:  # Its last phase has been given more epochs.
            self.state.reopen(self.steps_per_epoch)

        validation = self.data.labels.take(self.val_rows)
        truth = self.task.is_high(validation) if self.task.is_classifier else validation.scores
        truth, metric = truth[validation.has_score], self.task.metric
        can_choose = len(truth) >= MIN_VALIDATION_PHOTOS and len(set(truth)) > 1
        if not can_choose and len(validation.pairs.decided) >= MIN_VALIDATION_PHOTOS:
            metric, can_choose = "pair_accuracy", True
        self.best_by = metric if can_choose else None
        if not can_choose and self.phases[-1].uses_gradients:
            say("There are too few validation photos to pick the best epoch, so the last is kept.")
        judged = validation if len(validation) else self.data.labels.take(self.train_rows)
        self.state.constant = constant_baseline(self.task, judged, np.array(card.mean_target))
        self.logger = Logger(saver.folder, self.state, metric)

    def train(self, optimizer_state: dict[str, Any] | None) -> None:
        """Train the remaining phases. `optimizer_state` is for the one that is resumed."""
        for phase in self.phases[self.state.phase :]:
            if phase.uses_gradients:
                optimizer_state = self._train_phase(phase, optimizer_state)
            else:
                self._fit_head(phase)
            self.state.phase, self.state.phase_step = self.state.phase + 1, 0
            self.state.finished = self.state.phase == len(self.phases)
            if not self.state.finished:  # The last phase's is kept, to give it more epochs.
                optimizer_state = None
            self._save_last(optimizer_state)

    @property
    def _variants(self) -> list[Variant]:
        """The versions of a training photo that this phase draws from."""
        return variants_for(self.settings.augment, frozen=self.phases[self.state.phase].frozen)

    def _fit_head(self, phase: PhasePlan) -> None:
        """Have the model fit its head in one step, which counts as an epoch."""
        distributed.wrap_ddp(self.model)  # This copies rank 0's backbone to every rank.
        seen = np.zeros(len(self.train_rows), bool)
        if init := self.init:
            known = self.data.copies_of_trained(self.train_rows, init.trained_on, init.cleared)
            seen = np.isin(self.train_rows, list(known))
        source = Loader(self.model, self.data.reader, self.device)
        rows = np.concatenate([self.train_rows, self.val_rows])
        with cached_features(source, self.data.store, rows, self.saver.folder) as loader:
            loader.add(self.train_rows, self._variants)
            labels = self.data.labels.take(self.train_rows)
            features = loader.table(self.train_rows, self._variants)
            targets, loss = self.task.targets(labels), self.settings.loss
            data = HeadData(features, labels, targets, seen, self.task.is_classifier, loss)
            weights, out_of_fold = distributed.run_on_rank_zero(lambda: self.model.fit_head(data))
            self.model.load_state_dict(weights, strict=False)
            val_loss, metrics, scores = self._validate(loader)
        # Cross-validated scores are as fair a reference for percentiles as validation's are.
        self.validation_scores = self.task.scores(out_of_fold).tolist() + scores
        self.state.step += 1
        train_loss = self._mean_loss(out_of_fold, self.train_rows)
        cross_val = PhotoResults.of(self.task, labels, out_of_fold).metrics()
        epoch = Epoch(
            phase.name, 1, self.state.step, train_loss, val_loss, metrics, cross_val=cross_val
        )
        self._end_epoch(f"{self.settings.model} {phase.name}", epoch)

    def _end_epoch(self, title: str, epoch: Epoch) -> None:
        # A head fitted in one step is already good, so fine-tuning has to beat its loss as well.
        needs_both = not self.phases[0].uses_gradients
        if self.state.add_epoch(epoch, self.best_by, needs_both=needs_both):
            self.saver.save(BEST, self.state, self.validation_scores, None)
        self.logger.log_epoch(title, epoch)

    def _train_phase(
        self, phase: PhasePlan, optimizer_state: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Train what remains of a phase, and return its optimizer's state."""
        total = phase.epochs * self.steps_per_epoch
        total = min(total, self.settings.max_steps or total)
        if self.settings.warmup_steps > total:
            warn(f"This phase has {pluralize(total, 'step')}, so it ends before its warm-up does.")
        self.model.requires_grad_(False)
        for module in self.model.head, *self.model.phases()[self.state.phase].unfrozen:
            module.requires_grad_(True)
        # This copies rank 0's weights to every rank, so it comes before any features are cached.
        train_step = TrainStep(
            self.model,
            self.loss,
            phase,
            self.settings,
            batch_size=self.batch_size,
            state=optimizer_state,
        )
        loader = Loader(self.model, self.data.reader, self.device)
        if not phase.frozen:
            self.model.backbone_is_pretrained = False
            self._train_epochs(phase, total, loader, train_step)
            return train_step.state()
        first_steps = self._sample_epoch(0)[0][:total]
        trained = np.concatenate([step.rows for step in first_steps])
        needed = np.concatenate([trained, self.val_rows])
        with cached_features(loader, self.data.store, needed, self.saver.folder) as loader:
            loader.add(trained, self._variants)
            if self.state.step == 0 and not self.settings.init:
                self.model.calibrate(loader.train_batches(first_steps[:CALIBRATION_STEPS]))
            self._train_epochs(phase, total, loader, train_step)
        return train_step.state()

    def _train_epochs(
        self, phase: PhasePlan, total: int, loader: Loader, train_step: TrainStep
    ) -> None:
        """Train and validate each remaining epoch of a phase that has `total` steps."""
        name = self.settings.model + ("" if phase.name == "all" else f" {phase.name}")
        epoch_count = math.ceil(total / self.steps_per_epoch)
        for epoch in range(self.state.phase_step // self.steps_per_epoch, epoch_count):
            start = epoch * self.steps_per_epoch
            steps, targets = self._sample_epoch(epoch)
            steps = steps[: total - start]
            title = f"{name}, epoch {epoch + 1}/{epoch_count}"
            self._train_epoch(title, steps, targets, total, loader, train_step)

            train_loss = self.state.epoch_loss / sum(len(step.rows) for step in steps)
            val_loss, metrics, self.validation_scores = self._validate(loader)
            is_last = epoch + 1 == epoch_count
            settled = is_last or not phase.anneals
            result = Epoch(
                phase.name, epoch + 1, self.state.step, train_loss, val_loss, metrics, settled
            )
            self._end_epoch(title, result)
            # A frozen epoch is often quicker than saving is. The last is saved with its phase.
            if not is_last and (not phase.frozen or self.saver.is_due()):
                self._save_last(train_step.state())

    def _save_last(self, optimizer_state: dict[str, Any] | None) -> None:
        self.logger.flush()
        self.saver.save(LAST, self.state, self.validation_scores, optimizer_state)

    def _examples(
        self, rows: Rows, rng: np.random.Generator | None = None
    ) -> tuple[Rows, FeatureArray]:
        """One pass over these photos' labels: the rows that the loss takes, and their targets."""
        if not self.data.labels.pairs:
            rows = self.data.reader.shuffled(rows, rng) if rng else rows
            return rows, self.targets[rows]
        places, shares = in_twos(self.data.labels.take(rows), rng or np.random.default_rng(0))
        in_pair = shares.reshape(-1, 2).any(axis=1).repeat(2)
        targets = np.c_[self.targets[rows[places]] * ~in_pair[:, None], shares]
        return rows[places], targets.astype(np.float32)

    def _sample_epoch(self, epoch: int) -> tuple[list[BatchPlan], FeatureArray]:
        """An epoch's steps, and the targets of all their rows."""
        rng = np.random.default_rng([self.settings.seed, self.state.phase, epoch])
        rows, targets = self._examples(self.train_rows, rng)
        return sample_epoch(rows, self.model.columns, self.batch_size, rng, self._variants), targets

    def _train_epoch(
        self,
        title: str,
        steps: list[BatchPlan],
        targets: FeatureArray,
        total: int,
        loader: Loader,
        train_step: TrainStep,
    ) -> None:
        """Take this rank's part of the epoch's `steps`, less those taken before a resume."""
        done = self.state.phase_step % self.steps_per_epoch
        batches = loader.train_batches([step.rank_slice() for step in steps[done:]])
        pending: list[Tensor] = []
        steps_per_log = GPU_STEPS_PER_LOG if backend_of(self.device).is_accelerator else 1
        with progress(title, len(steps), done) as advance:
            for step, inputs in zip(steps[done:], batches, strict=True):
                train_step.set_lr(self.state.phase_step, total)
                train_step.seed_dropout(self.state.step)
                start = self.state.phase_step % self.steps_per_epoch * self.batch_size
                own = send(targets[start : start + self.batch_size], self.device)
                pending.append(train_step.run(inputs, own))
                self.state.step += 1
                self.state.phase_step += 1

                ends_epoch = step is steps[-1]
                if len(pending) < steps_per_log and not ends_epoch:
                    continue
                values = torch.cat(pending).cpu()
                self._check_finite(values)
                self.state.epoch_loss = sum(values.tolist(), self.state.epoch_loss)
                self.logger.log_scalars({"train/step_loss": values.mean().item()})
                advance(len(pending))  # Only now has the device finished these steps.
                pending.clear()
                saving = not ends_epoch and self.saver.is_due()
                if saving or ends_epoch:
                    self._check_finite(*self.model.parameters())
                if saving:
                    self._save_last(train_step.state())

    def _validate(self, loader: Loader) -> tuple[float | None, Metrics, list[float]]:
        """The validation loss, the metrics, and each photo's predicted score."""
        if not len(self.val_rows):
            return None, dict.fromkeys(TITLES), []
        probabilities = loader.predict(self.val_rows)
        loss = self._mean_loss(probabilities, self.val_rows)
        results = PhotoResults.of(self.task, self.data.labels.take(self.val_rows), probabilities)
        return loss, results.metrics(), results.predicted.tolist()

    def _mean_loss(self, probabilities: Floats, rows: Rows) -> float:
        examples, targets = self._examples(rows)
        probabilities = probabilities[np.searchsorted(rows, examples)]
        logits = torch.tensor(probabilities, device=self.device).clamp(min=1e-12).log().float()
        sent = send(targets, self.device)
        parts = map(self.loss, logits.split(PHOTOS_PER_LOSS), sent.split(PHOTOS_PER_LOSS))
        loss = torch.cat(list(parts)).mean()
        self._check_finite(loss)
        return float(loss)

    def _check_finite(self, *tensors: Tensor) -> None:
        if not torch.stack([tensor.detach().sum() for tensor in tensors]).isfinite().all():
            problem = (
                f"The loss stopped being finite by step {self.state.step:,}. The likely cause "
                "is too high a learning rate: lower --lr or --head-lr, and add --overwrite."
            )
            if self.settings.loss and self.settings.loss not in losses.LOSSES:
                problem += (
                    f" Or {self.settings.loss} fails on a batch of one photo, or on equal "
                    "predictions, which every head starts with."
                )
            raise FovealError(problem)
