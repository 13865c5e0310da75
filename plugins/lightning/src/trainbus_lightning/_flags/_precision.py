"""The `precision` flag: trainbus's plugin for the mixed modes, and casts for the true ones."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from trainbus_lightning._errors import unsupported
from trainbus_lightning._library import Library, plugin_named
from trainbus_lightning._partial_api import PartialAPI

_SHORT = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_MIXED = {"16-mixed": "fp16", "bf16-mixed": "bf16"}
_TRUE = {
    "32-true": None,
    "64-true": torch.float64,
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
}


def full_name(flag: object) -> str:
    return _SHORT.get(str(flag), str(flag))


class Precision(PartialAPI):
    """`dtype` is what the model and its inputs are cast to, if anything."""

    _path = "trainer.precision_plugin"

    def __init__(self, flag: object, device: torch.device, library: Library) -> None:
        name = "32-true" if flag is None else full_name(flag)
        if name not in _MIXED and name not in _TRUE:
            raise unsupported(f"precision={flag!r}", f"Use one of {[*_TRUE, *_MIXED]}.")
        if name == "16-mixed" and device.type == "cpu":
            name = "bf16-mixed"
            warnings.warn(
                'On the CPU, precision="16-mixed" runs as "bf16-mixed", as in Lightning.',
                stacklevel=4,
            )
        self.precision = name
        self.dtype = _TRUE.get(name)
        self.plugin = plugin_named("precision")(_MIXED[name]) if name in _MIXED else None
        self.library, self._device = library, device
        self._desired_input_dtype = self.dtype  # ThroughputMonitor reads this.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Callbacks tell the precision with `isinstance`."""
        kind = (
            "Mixed" if self.plugin else {None: "", torch.float64: "Double"}.get(self.dtype, "Half")
        )
        return self.library.get(f"plugins.precision.{kind}Precision")

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return Precision, (self.precision, self._device, self.library)

    @contextlib.contextmanager
    def tensor_init_context(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype or before)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def forward_context(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which a step runs."""
        if self.plugin is None:
            return self.tensor_init_context()
        # With cached casts, a weight that is used twice would sum its gradients in 16 bits.
        dtype = torch.float16 if self.precision == "16-mixed" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, cache_enabled=False)

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        """Clip the gradients. `LightningModule.clip_gradients` calls this."""
        if clip_val > 0:
            tools = torch.nn.utils
            by_value = gradient_clip_algorithm == "value"
            clip = tools.clip_grad_value_ if by_value else tools.clip_grad_norm_
            # Unlike `parameters_of`, Lightning counts a parameter that is listed twice as two.
            clip([p for group in optimizer.param_groups for p in group["params"]], clip_val)
