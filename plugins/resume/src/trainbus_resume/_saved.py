"""The `saved` plugin."""

from collections.abc import Mapping
from typing import Any

import trainbus as tb
from trainbus.nested import copied


class Saved:
    """Makes other objects a part of the run's state, such as a replay buffer or an environment.

    Args:
        objects: The objects by name. Each needs `state_dict` and `load_state_dict`.
    """

    name = "saved"
    traits = tb.Traits(state_per_rank=True, order_free=True, unique="Give one all the objects.")

    def __init__(self, **objects: Any) -> None:
        for name, given in objects.items():
            if not (hasattr(given, "state_dict") and hasattr(given, "load_state_dict")):
                raise tb.ConfigurationError(
                    f"Saved({name}=...) got a {type(given).__name__}. Give it the methods "
                    "`state_dict` and `load_state_dict`."
                )
        self._objects = objects

    def setup(self, trainer: tb.Trainer) -> None:
        for name, given in self._objects.items():
            if given is trainer.model or any(given is each for each in trainer.plugins.values()):
                raise tb.ConfigurationError(f"The trainer saves {name!r} already. Leave it out.")

    def state_dict(self) -> dict[str, Any]:
        return {name: given.state_dict() for name, given in self._objects.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.keys() != self._objects.keys():
            raise tb.ConfigurationError(
                f"The state holds the objects {sorted(state)}, but `Saved` has "
                f"{sorted(self._objects)}. Give it the same names."
            )
        for name, given in self._objects.items():
            given.load_state_dict(copied(state[name]))  # An object may keep what it is given.


def saved_objects(trainer: tb.Trainer) -> list[Any]:
    plugins = (plugin for plugin in trainer.plugins.values() if isinstance(plugin, Saved))
    return [given for plugin in plugins for given in plugin._objects.values()]  # noqa: SLF001
