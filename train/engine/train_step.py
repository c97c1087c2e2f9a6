"""One training step: forward, backward and the optimizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveal.runtime.devices import backend_of, gpu_memory
from foveal.train import distributed
from foveal.train.engine.cuda_graph import CudaGraphStep
from foveal.train.engine.losses import LOSSES, Loss
from foveal.train.models.base import Model
from foveal.train.schedule import PhasePlan
from foveal.train.settings import Settings

# Smaller GPUs use no CUDA graph: it would hold memory that validation needs, and gain little.
MIN_GRAPH_GPU_BYTES = 6 * 10**9


class Objective(nn.Module):
    """The model and its loss as one module, for DDP to wrap. It returns each photo's loss.

    Its inputs are each column's images or, without `takes_images`, their cached features. They
    are this rank's part of the batch. The targets and the losses are those of the whole batch, so
    a loss that compares photos gives the same result with any number of ranks.
    """

    def __init__(self, model: Model, loss: Loss, *, takes_images: bool) -> None:
        super().__init__()
        self.model, self.loss, self.takes_images = model, loss, takes_images
        self.dropouts = [layer for layer in model.dropout_layers() if layer.p]

    def trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def forward(self, inputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        if inputs:
            logits = self._logits(inputs)
        else:  # Empty logits that depend on every parameter, so that DDP's all-reduce still runs.
            nothing = [weights[None][:0].flatten() for weights in self.trained_parameters()]
            logits = torch.cat(nothing).reshape(0, self.model.output_layer.out_features)
        return self.loss(distributed.whole_batch(logits, len(targets)), targets)

    def _logits(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the model with its dropout on. It is off everywhere else."""
        for layer in self.dropouts:
            layer.train()
        if self.takes_images:
            inputs = [self.model.features(n, images) for n, images in enumerate(inputs)]
        logits = self.model(inputs)
        for layer in self.dropouts:
            layer.eval()
        return logits


class TrainStep:
    """Takes one phase's steps, for the parameters that require gradients."""

    def __init__(
        self,
        model: Model,
        loss: Loss,
        phase: PhasePlan,
        settings: Settings,
        *,
        batch_size: int,
        state: dict[str, Any] | None,
    ) -> None:
        objective = Objective(model, loss, takes_images=not phase.frozen)
        trained = objective.trained_parameters()
        self._objective, self._phase = distributed.wrap_ddp(objective), phase
        self._settings, self._has_dropout = settings, bool(objective.dropouts)
        self._photos_per_rank = batch_size / distributed.world_size()  # DDP averages the ranks.
        device = trained[0].device
        lr = torch.tensor(phase.lr, device=device)  # A tensor, so that a CUDA graph sees it change.
        options: dict[str, Any] = {"lr": lr, "weight_decay": phase.weight_decay, "fused": True}
        use_graph = can_use_cuda_graph(model, settings, phase, device)
        self._graph_step = CudaGraphStep(batch_size) if use_graph else None
        self._optimizer: torch.optim.Optimizer
        if phase.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(trained, momentum=settings.momentum, **options)
        else:
            self._optimizer = torch.optim.AdamW(trained, capturable=use_graph, **options)
        if state:  # Its saved options are left out, as they depend on the device.
            self._optimizer.load_state_dict(self.state() | {"state": state["state"]})

    def set_lr(self, done: int, total: int) -> None:
        """Set the learning rate for the step that follows `done` of the phase's `total`."""
        warmup = self._settings.warmup_steps
        if self._phase.anneals or warmup:
            rise = min(1, (done + 1) / warmup) if warmup else 1
            fall = 1 - done / total if self._phase.anneals else 1
            self._optimizer.param_groups[0]["lr"].fill_(self._phase.lr * rise * fall)

    def seed_dropout(self, step: int) -> None:
        """Make the masks depend on the run's step alone, so that a resume draws the same."""
        if self._has_dropout:
            seeds = np.random.SeedSequence([self._settings.seed, step, distributed.rank()])
            torch.manual_seed(int(seeds.generate_state(1)[0]))

    def run(self, inputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        """Take a step, as `Objective` describes. Nothing here waits for the device."""
        # Not the mean, which would give a short last batch's photos more weight.
        tensors = targets.new_full((len(targets),), 1 / self._photos_per_rank), targets, *inputs
        return self._graph_step(self._step, tensors) if self._graph_step else self._step(*tensors)

    def _step(self, weights: Tensor, targets: Tensor, *inputs: Tensor) -> Tensor:
        losses = self._objective(inputs, targets)
        (weights * losses).sum().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return losses.detach()

    def state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()


def can_use_cuda_graph(
    model: Model, settings: Settings, phase: PhasePlan, device: torch.device
) -> bool:
    if not backend_of(device).has_graphs or distributed.is_distributed():
        return False
    # A user's own code may copy values to or from the host, or be misled by the graph's padding.
    if settings.loss not in LOSSES or not model.replays(frozen=phase.frozen):
        return False
    return phase.frozen or gpu_memory(device) >= MIN_GRAPH_GPU_BYTES
