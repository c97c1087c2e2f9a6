"""Lets a command run under torchrun."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any


def with_torchrun(command: Callable[..., None]) -> Callable[..., None]:
    """Under torchrun, run the command inside the process group."""

    @wraps(command)
    def wrapper(**options: Any) -> None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return command(**options)
        from foveal.train import distributed

        with distributed.process_group(options["device"]):
            return command(**options)

    return wrapper
