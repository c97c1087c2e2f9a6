"""Reports a run's progress: on the terminal, to TensorBoard, and as curves.png."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from foveal.runtime.files import inside
from foveal.runtime.run_files import CURVES, LOG
from foveal.runtime.terminal import say
from foveal.train import distributed
from foveal.train.checkpoints.state import Epoch, TrainState
from foveal.train.engine.curves import plot_curves


class Logger:
    """Only rank 0 writes. `metric` is the one that chooses the best epoch."""

    def __init__(self, folder: Path, state: TrainState, metric: str) -> None:
        self._folder, self._state, self._metric = folder, state, metric
        self._writer = None
        if distributed.is_rank_zero():
            # Whatever a killed run logged after its last checkpoint is about to be logged again.
            self._writer = SummaryWriter(inside(folder, LOG), purge_step=state.step + 1)

    def log_scalars(self, scalars: dict[str, float]) -> None:
        if self._writer:
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, self._state.step)

    def log_epoch(self, title: str, epoch: Epoch) -> None:
        values = {"train/loss": epoch.train_loss, "val/loss": epoch.val_loss}
        values |= {f"val/{name}": value for name, value in epoch.val.items()}
        scalars = {tag: value for tag, value in values.items() if value is not None}
        self.log_scalars(scalars)
        shown = (tag for tag in scalars if tag.endswith(("/loss", f"/{self._metric}")))
        say(f"{title}: " + ", ".join(f"{tag} {scalars[tag]:.4f}" for tag in shown))

    def flush(self) -> None:
        """Flush the TensorBoard log, and redraw curves.png."""
        if self._writer:
            self._writer.flush()
            if self._state.epochs:
                plot_curves(self._state, self._metric, self._folder / CURVES)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
