"""A run's phases: the model's own, with the user's options applied."""

from dataclasses import dataclass, field, replace

from foveal.train.settings import Settings

RIDGE = "ridge"  # In place of an optimizer: the model fits its head in one step.
PHASE_OPTIONS = ("epochs", "lr", "optimizer", "weight_decay")


@dataclass(frozen=True)
class PhasePlan:
    """A model's `Phase` as a run trains it: with the user's options, and in plain values.

    A card stores it, so it holds no modules.
    """

    name: str
    epochs: int
    optimizer: str
    lr: float
    weight_decay: float
    frozen: bool  # Only the head trains.
    anneals: bool
    # The epochs that it had at first, if it has since been given more.
    first_epochs: int | None = field(default=None, compare=False)

    @property
    def uses_gradients(self) -> bool:
        return self.optimizer != RIDGE


def with_options(defaults: list[PhasePlan], settings: Settings) -> list[PhasePlan]:
    """Override the phases' epochs, rate, optimizer and weight decay with any in `settings`."""
    phases = []
    for phase in defaults:
        options = {name: getattr(settings, name) for name in PHASE_OPTIONS}
        if phase.frozen:
            options |= {"epochs": settings.head_epochs or settings.epochs, "lr": settings.head_lr}
        if not phase.uses_gradients:
            options = {}
        phases.append(replace(phase, **{k: v for k, v in options.items() if v is not None}))
    return phases


def resolve_schedule(settings: Settings, phases: list[PhasePlan]) -> Settings:
    """`settings` with the values that `phases` use, whether the user or the model chose them."""
    head, last = next((phase for phase in phases if phase.frozen), None), phases[-1]
    settings = replace(settings, **{name: getattr(last, name) for name in PHASE_OPTIONS})
    if head:
        return replace(settings, head_epochs=head.epochs, head_lr=head.lr)
    return replace(settings, head_epochs=None, head_lr=None)
