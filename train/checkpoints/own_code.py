"""Notices when a user's own model or loss has been edited since a run recorded it."""

from foveal.runtime import plugins
from foveal.train.checkpoints.old_digest import OLD_DIGEST_LENGTH, old_digest


def advice_on_edit(kind: str, name: str, own_code: dict[str, str]) -> str | None:
    """How to go on if this model or loss differs from a run's `own_code`, and otherwise None."""
    if not (recorded := own_code.get(name)):
        return None
    identity = plugins.identity(kind, name)
    is_old = len(recorded) == OLD_DIGEST_LENGTH
    if recorded in identity.digests or (is_old and recorded == old_digest(kind, name)):
        return None
    return identity.how_to_accept(recorded)
