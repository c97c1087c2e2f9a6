"""The one training loop, for every model."""

import json
import math
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from foveal.runtime.errors import FovealError
from foveal.runtime.files import inside, write_if_changed
from foveal.runtime.terminal import progress, say
from foveal.train import losses
from foveal.train.checkpoint import BEST, LAST, SUMMARY, Card, Checkpoint
from foveal.train.data import Data
from foveal.train.feed import CachedFeed, Feed, Step
from foveal.train.history import CURVES, LOG, Epoch, Progress, plot_curves
from foveal.train.metrics import TITLES, Outcomes
from foveal.train.models.base import Model, Phase
from foveal.train.schedule import epoch_steps, phases_of, start_phase

FEWEST_TO_CHOOSE_BY = 10
STEPS_PER_LOG = 20  # Reading a loss makes the host wait for the GPU.


class Trainer:
    def __init__(
        self,
        model: Model,
        card: Card,
        data: Data,
        folder: Path,
        device: torch.device,
        save_seconds: float,
    ) -> None:
        self.model, self.card, self.data, self.folder = model, card, data, folder
        self.device, self.save_seconds = device, save_seconds
        self.settings, self.task = card.settings, card.task
        self.train_rows, self.val_rows = (
            data.rows([split], card.task) for split in ("train", "val")
        )
        self.val_labels = data.labels.take(self.val_rows)
        self.targets = torch.tensor(card.task.targets(data.labels), dtype=torch.float32)
        self.class_shares = torch.tensor(card.mean_target, device=device)
        self.steps_per_epoch = math.ceil(len(self.train_rows) / self.settings.batch_size)

        self.metric = "balanced_accuracy" if self.task.is_classifier else "srcc"
        truth = (
            self.task.is_high(self.val_labels)
            if self.task.is_classifier
            else self.val_labels.scores
        )
        self.can_choose = len(truth) >= FEWEST_TO_CHOOSE_BY and len(set(truth)) > 1
        self.progress = Progress()
        self.validation_scores: list[float] = []
        self.saved_at = time.monotonic()

    def train(self, last: Checkpoint | None) -> Progress:
        """Train from the start, or go on from the last checkpoint."""
        optimizer_state = None
        if last and last.resume:
            self.model.load_state_dict(last.weights)
            self.progress = Progress.from_dict(last.resume["progress"])
            self.validation_scores, optimizer_state = (
                last.validation_scores,
                last.resume["optimizer"],
            )
            say(f"Resuming {self.folder} from step {self.progress.step:,}.")
        if not self.can_choose:
            say(
                "There are too few validation photos to choose by, so the last checkpoint is the best."
            )

        phases = phases_of(self.model, self.settings)
        with SummaryWriter(inside(self.folder, LOG), purge_step=self.progress.step + 1) as self.log:
            for phase in phases[self.progress.phase :]:
                optimizer = start_phase(self.model, phase, self.settings.momentum)
                if optimizer_state:
                    optimizer.load_state_dict(optimizer_state)
                    optimizer_state = None
                self._train_phase(phase, optimizer)
                self.progress.phase, self.progress.phase_step = self.progress.phase + 1, 0
                self.progress.finished = self.progress.phase == len(phases)
                self._save_last(None)
        return self.progress

    def _train_phase(self, phase: Phase, optimizer: torch.optim.Optimizer) -> None:
        total = phase.epochs * self.steps_per_epoch
        total = min(total, self.settings.max_steps or total)
        feed = Feed(self.model, self.data.reader, self.device)
        if not phase.unfrozen:
            needed = [step.rows for step in self._steps(0)[:total]]
            feed = CachedFeed(feed, np.concatenate([*needed, self.val_rows]), self.folder)

        name = f"{self.settings.model} {phase.name}" if phase.name != "all" else self.settings.model
        first_epoch = self.progress.phase_step // self.steps_per_epoch
        epoch_count = math.ceil(total / self.steps_per_epoch)
        for epoch in range(first_epoch, epoch_count):
            start = epoch * self.steps_per_epoch
            steps = self._steps(epoch)[: total - start]
            title = f"{name}, epoch {epoch + 1}/{epoch_count}"
            self._train_epoch(title, steps, self.progress.phase_step - start, feed, optimizer)
            self._validate(title, phase, epoch, sum(len(step.rows) for step in steps), feed)
            # Frozen epochs are often quicker than saving is. The last is saved with its phase.
            if epoch + 1 < epoch_count and (phase.unfrozen or self._save_is_due()):
                self._save_last(optimizer)

    def _steps(self, epoch: int) -> list[Step]:
        return epoch_steps(
            self.data.reader,
            self.train_rows,
            self.model.columns,
            self.settings,
            self.progress.phase,
            epoch,
        )

    def _train_epoch(
        self, title: str, steps: list[Step], done: int, feed: Feed, optimizer: torch.optim.Optimizer
    ) -> None:
        unread: list[Tensor] = []
        with progress(title, len(steps), done) as advance:
            for step, features in zip(steps[done:], feed.drawn(steps[done:]), strict=True):
                loss = self._loss(self.model(features), self.targets[step.rows])
                optimizer.zero_grad()
                # Not the mean, which would give a short last batch's photos more weight.
                (loss.sum() / min(self.settings.batch_size, len(self.train_rows))).backward()
                optimizer.step()
                unread.append(loss.detach())
                self.progress.step += 1
                self.progress.phase_step += 1
                advance(1)

                ends_epoch = step is steps[-1]
                saving = self._save_is_due() and not ends_epoch
                if saving or ends_epoch or len(unread) == STEPS_PER_LOG:
                    self._record_losses(torch.cat(unread).tolist())
                    unread.clear()
                if saving:
                    self._save_last(optimizer)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = targets.to(logits.device, non_blocking=True)
        if self.task.is_classifier:
            return losses.balanced_cross_entropy(
                logits, targets, self.class_shares.to(logits.device)
            )
        return losses.emd(logits, targets)

    def _record_losses(self, values: list[float]) -> None:
        self._check_finite(sum(values))
        self.progress.epoch_loss = sum(values, self.progress.epoch_loss)
        self.log.add_scalar("train/step_loss", np.mean(values), self.progress.step)

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise FovealError(
                f"The loss stopped being finite by step {self.progress.step:,}. The likely cause is "
                "too high a learning rate: start again with a lower --lr or --head-lr."
            )

    def _validate(self, title: str, phase: Phase, epoch: int, seen: int, feed: Feed) -> None:
        self._check_finite(
            sum(float(weights.detach().sum()) for weights in self.model.parameters())
        )
        val_loss, metrics = None, dict.fromkeys(TITLES)
        if len(self.val_rows):
            probabilities = feed.predict(self.val_rows)
            logits = torch.tensor(probabilities).clamp(min=1e-12).log()
            val_loss = float(self._loss(logits, self.targets[self.val_rows]).mean())
            self._check_finite(val_loss)
            outcomes = Outcomes.of(self.task, self.val_labels, probabilities)
            metrics, self.validation_scores = outcomes.metrics(), outcomes.predicted.tolist()

        state = self.progress
        result = Epoch(
            phase.name, epoch + 1, state.step, state.epoch_loss / seen, val_loss, metrics
        )
        state.epochs.append(result)
        state.epoch_loss = 0.0
        if (
            state.best is None
            or not self.can_choose
            or self._merit(result) > self._merit(state.epochs[state.best])
        ):
            state.best = len(state.epochs) - 1
            self._checkpoint(None).save(self.folder / BEST)

        scalars = {"train/loss": result.train_loss, "val/loss": val_loss}
        scalars |= {f"val/{name}": value for name, value in metrics.items()}
        for tag, value in scalars.items():
            if value is not None:
                self.log.add_scalar(tag, value, state.step)
        shown = ("train/loss", "val/loss", f"val/{self.metric}")
        say(
            f"{title}: "
            + ", ".join(f"{tag} {scalars[tag]:.4f}" for tag in shown if scalars[tag] is not None)
        )

    def _merit(self, epoch: Epoch) -> tuple[float, float]:
        value = epoch.val[self.metric]
        return -math.inf if value is None else value, -(epoch.val_loss or 0)

    def _save_is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.save_seconds

    def _checkpoint(self, resume: dict[str, object] | None) -> Checkpoint:
        trained_on = self.data.digests(self.train_rows)
        return Checkpoint(
            self.card, self.model.state_dict(), trained_on, self.validation_scores, resume
        )

    def _save_last(self, optimizer: torch.optim.Optimizer | None) -> None:
        resume = {
            "progress": asdict(self.progress),
            "optimizer": optimizer and optimizer.state_dict(),
        }
        self._checkpoint(resume).save(self.folder / LAST)
        write_summary(self.folder, self.card, self.progress)
        if self.progress.epochs:
            plot_curves(self.progress, self.metric, self.folder / CURVES)
        self.log.flush()
        self.saved_at = time.monotonic()


def write_summary(folder: Path, card: Card, progress: Progress) -> None:
    summary = {"card": asdict(card), "progress": asdict(progress)}
    write_if_changed(inside(folder, SUMMARY), json.dumps(summary, indent=2).encode())
