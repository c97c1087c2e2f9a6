"""Gives a run more epochs. Only its last phase grows, since the others are behind it."""

import math
from dataclasses import replace

from foveal.train.checkpoints.card import Card
from foveal.train.schedule import PhasePlan, resolve_schedule


def asks_for_more(earlier: Card, card: Card) -> bool:
    """Whether `card` has more epochs than `earlier`, or repeats the command that extended it."""

    def names(one: Card) -> dict[str, list[str]]:
        return {model: [phase.name for phase in phases] for model, phases in one.schedule.items()}

    done, asked = earlier.phases[-1], card.phases[-1].epochs
    # --epochs sets a head phase too. Any other length for it is another run.
    keeps_head = card.settings.head_epochs in (earlier.settings.head_epochs, asked)
    is_repeat = asked == done.epochs and done.first_epochs is not None
    return names(earlier) == names(card) and keeps_head and (asked > done.epochs or is_repeat)


def with_epochs_of(earlier: Card, card: Card) -> Card:
    """`card`, with every phase as long as in `earlier`."""
    schedule = {
        model: [
            replace(phase, epochs=old.epochs, first_epochs=old.first_epochs)
            for phase, old in zip(phases, earlier.schedule[model], strict=True)
        ]
        for model, phases in card.schedule.items()
    }
    return _with_schedule(card, schedule)


def extended(card: Card, epochs: int) -> Card:
    """`card`, with this many epochs in its last phase."""
    *before, last = card.phases
    longer = replace(last, epochs=epochs, first_epochs=last.first_epochs or last.epochs)
    return _with_schedule(card, card.schedule | {card.settings.model: [*before, longer]})


def ends_at_max_steps(card: Card) -> bool:
    """Whether --max-steps ends the last phase, so that more epochs would add no step."""
    steps = card.phases[-1].epochs * math.ceil(card.photos["train"] / card.settings.batch_size)
    return steps >= (card.settings.max_steps or math.inf)


def _with_schedule(card: Card, schedule: dict[str, list[PhasePlan]]) -> Card:
    settings = resolve_schedule(card.settings, schedule[card.settings.model])
    return replace(card, settings=settings, schedule=schedule)
