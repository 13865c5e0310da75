"""The keys of a trainer's state, and what a state of an older release lacks."""

from collections.abc import Mapping
from typing import Any

import trainbus as tb

_KEYS = (
    "model", "switches", "gradients", "optimizers", "schedulers", "progress", "plugins", "metrics",
    "random", "data",
)  # fmt: skip


def upgraded(state: Any) -> dict[str, Any]:
    """Return `state` with every key of today's format, or refuse what is no trainer's state.

    The first format has no set-up record, no digests of the data and no parameters' names.
    The second has no attributes, no summary of the rows and no settings.
    """
    if not isinstance(state, Mapping) or any(key not in state for key in _KEYS):
        found = f"the keys {list(state)[:8]}" if isinstance(state, Mapping) else repr(type(state))
        raise tb.ConfigurationError(
            f"This is not a trainer's state: it has {found}, not {list(_KEYS)}. To load weights "
            "alone, call `model.load_state_dict`."
        )
    data: dict[str, Any] = {
        "digests": None, "offset": 0, "groups": [], "batches": 0, "next": None, "memory": {},
        "previous": None, "attributes": None, "first_attributes": None, "rows": {}, "live": False,
        "made": False, "carries": False, "pending": [],
    }  # fmt: skip
    setup: dict[str, Any] = {
        "settings": {}, "start": {"epoch": 0, "steps": []}, "replaced": None, "max_epochs": None,
    }  # fmt: skip
    return {
        "attributes": None,
        "resized": [],
        "call_counts": {},
        **state,
        "setup": state.get("setup") and setup | dict(state["setup"]),
        "optimizers": [{"names": None, "outside": {}, **entry} for entry in state["optimizers"]],
        "progress": {"unfinished": None, **state["progress"]},
        "data": {**data, **state["data"]},
    }
