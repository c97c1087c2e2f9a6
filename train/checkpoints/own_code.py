"""Records a user's own model and loss in a run, and notices when they have been edited."""

from foveal.runtime import plugins
from foveal.train.checkpoints.old_digest import OLD_DIGEST_LENGTH, old_digest
from foveal.train.engine.losses import LOSSES
from foveal.train.models import MODELS
from foveal.train.settings import Settings


def own_code_digests(settings: Settings) -> dict[str, str]:
    """The digest of the run's model and of its loss, by name, if they are the user's."""
    own = {}
    if settings.model not in MODELS:
        own[settings.model] = plugins.identity("model", settings.model).digest
    if settings.loss and settings.loss not in LOSSES:
        own[settings.loss] = plugins.identity("loss", settings.loss).digest
    return own


def advice_on_edit(kind: str, name: str, own_code: dict[str, str]) -> str | None:
    """How to go on if this model or loss differs from a run's `own_code`, and otherwise None."""
    if not (recorded := own_code.get(name)):
        return None
    identity = plugins.identity(kind, name)
    is_old = len(recorded) == OLD_DIGEST_LENGTH
    if recorded in identity.digests or (is_old and recorded == old_digest(kind, name)):
        return None
    return identity.how_to_accept(recorded)
