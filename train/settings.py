"""Everything that a user chooses about a run."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the model or to the data."""

    model: str = "ffven"
    backbone: str | None = None
    tap: int | None = None
    views: tuple[str, ...] | None = None
    init: str | None = None  # A digest of the earlier run's weights, when this run starts from one.

    label_rule: str | None = None
    threshold: float | None = None
    protocol: str = "store"
    split_seed: int = 0
    max_variance: float | None = None
    fold: str | None = None

    seed: int = 0
    batch_size: int = 16
    epochs: int | None = None
    head_epochs: int | None = None
    max_steps: int | None = None
    lr: float | None = None
    head_lr: float | None = None
    optimizer: str | None = None
    momentum: float = 0.9
    weight_decay: float | None = None

    def differences(self, other: "Settings") -> list[str]:
        """This run's value of each option on which the two disagree."""
        values = ((f.name, getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return [
            f"{option_name(name)} {'unset' if ours is None else ours}"
            for name, ours, theirs in values
            if ours != theirs
        ]


def option_name(field: str) -> str:
    return "--" + field.replace("_", "-")
