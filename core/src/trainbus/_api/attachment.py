"""The tie between a trainer and the modules that it has run.

A model may ask for its trainer, and a trainer holds its model. If both references were strong, a
finished trial would stay in memory until the cycle collector ran. So the model's is weak, and a
trainer that goes first leaves its parts here, from which an equal one is made on demand.
"""

import weakref
from collections.abc import Callable
from typing import Any

from trainbus._state.log_router import LogRouter
from trainbus._state.run_state import RunState


class Attachment:
    """What a trainer leaves on the modules that it runs."""

    def __init__(self, trainer: Any, state: RunState, logs: LogRouter) -> None:
        self.state, self.logs = state, logs
        self.living = weakref.ref(trainer)
        self.revive: Callable[[Attachment], Any] | None = None

    @property
    def trainer(self) -> Any:
        trainer = self.living()
        if trainer is None and self.revive is not None:
            trainer = self.revive(self)
            self.living, self.revive = weakref.ref(trainer), None
        return trainer
