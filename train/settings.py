"""Everything that a user chooses about a run."""

from dataclasses import dataclass

OPTIMIZERS = ("sgd", "adamw")


@dataclass(frozen=True)
class Settings:
    """The options of `train run`.

    None leaves the choice to the model or to the data. A run's card records what was chosen.
    """

    model: str = "ffven"
    backbone: str | None = None
    tap: int | None = None
    views: tuple[str, ...] | None = None
    input_size: int = 224  # The side of the views, which the store decides.
    init: str | None = None  # A digest of the earlier run's weights, when this run starts from one.

    label_rule: str | None = None
    threshold: float | None = None
    protocol: str = "store"
    split_seed: int = 0
    max_variance: float | None = None
    fold: str | None = None
    keep_copies: bool = False

    seed: int = 0
    batch_size: int = 16
    epochs: int | None = None
    head_epochs: int | None = None
    fine_tune: bool | None = None
    max_steps: int | None = None
    lr: float | None = None
    head_lr: float | None = None
    optimizer: str | None = None
    momentum: float = 0.9
    weight_decay: float | None = None
    warmup_steps: int = 0

    augment: tuple[str, ...] = ()
    loss: str | None = None
    dropout: float | None = None

    def __post_init__(self) -> None:
        # A card stores a list, and the order means nothing.
        object.__setattr__(self, "augment", tuple(sorted(self.augment)))

    def differences(self, other: "Settings") -> dict[str, str]:
        """For each field that differs from `other`, the option that gives the value here."""
        return {
            name: _as_option(name, value)
            for name, value in vars(self).items()
            if value != getattr(other, name)
        }


def _as_option(field: str, value: object) -> str:
    if value is None or value is False or value == ():
        return f"no {option_name(field)}"
    if value is True:
        return option_name(field)
    if field == "init":
        return "--init from other weights"  # A user cannot type the digest.
    if field == "input_size":
        return f"views of {value} px"
    return f"{option_name(field)} {','.join(value) if isinstance(value, tuple) else value}"


def option_name(field: str) -> str:
    return "--" + field.replace("_", "-")
