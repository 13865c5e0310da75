"""What the plugin adds to a checkpoint, so that it can be exported without the script."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

import trainbus as tb
from trainbus_huggingface import _adapters, _description, _origin
from trainbus_huggingface._models import active_adapters, base_of
from trainbus_huggingface._pretrained import copy_processor

_BASE, _NEW_END = "_trainbus_base", "_trainbus_new_end"


class Saving:
    def __init__(self) -> None:
        self._tokenizer_files: dict[str, Tensor] = {}
        self._packed: Any = ...  # No tokenizer yet, and not even None.
        self._kept: list[str] | None = None

    def begin(self, model: nn.Module) -> None:
        """Take note of the model before a fit changes it."""
        base, self._kept = base_of(model), None
        if _BASE not in vars(base):  # It stays with the model, for another trainer's fit.
            origin = _origin.origin_of(model)
            unknown = origin is None and active_adapters(model)
            marks = _origin.marks_at_start(model) if unknown else None
            vars(base)[_BASE] = {"origin": origin, "marks": marks}

    def state_of(self, model: nn.Module, tokenizer: Any) -> dict[str, Any]:
        def save(folder: str) -> None:
            copy_processor(model, folder)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)

        if tokenizer is not self._packed and (tokenizer is not None or not self._tokenizer_files):
            self._tokenizer_files, self._packed = _description.pack_files(save), tokenizer
        return {"model": _described(model), "tokenizer": self._tokenizer_files}

    def load(self, model: nn.Module, tokenizer: Any, state: Mapping[str, Any]) -> None:
        _adapters.check_same_settings(model, _description.adapter_settings(state["model"]))
        if tokenizer is None:  # One that only the first run was given is kept.
            self._tokenizer_files = dict(state["tokenizer"])

    def frozen_to_keep(self, trainer: tb.Trainer, model: nn.Module) -> list[str]:
        """Name the frozen parameters that loading the base model would not give again."""
        if self._kept is None:
            described = _described(model)
            marks = described.get("marks")
            if described.get("origin") and "class" in described:
                marks = trainer.broadcast(None if trainer.rank else _loaded_marks(described))
            frozen = _origin.frozen_in(model)
            changed = [] if marks is None else _origin.differing(frozen, marks)
            self._kept = [*changed, *described.get("adapter", {}).values()]
        return self._kept


def _described(model: nn.Module) -> dict[str, Any]:
    own = vars(base_of(model))
    return {**_description.describe(model), **own.get(_BASE, {}), "new_end": _NEW_END in own}


def _loaded_marks(described: Mapping[str, Any]) -> _origin.Marks:
    try:
        return _origin.marks_of_base(described)
    except tb.ConfigurationError:
        return {}  # With no base to compare with, nothing may be left out.


def add_end_token(model: nn.Module, end: int | None) -> None:
    """Have generation stop at this token too, which the data may teach."""
    if end is None or not (base := base_of(model)).can_generate():
        return
    known = base.generation_config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if end not in known:
        base.generation_config.eos_token_id = [end, *known]
        vars(base)[_NEW_END] = True
