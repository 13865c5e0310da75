"""Adding what the listeners of `loss_terms` return to the step's loss."""

from collections.abc import Generator, Mapping
from typing import Any

from torch import Tensor

from trainbus._bus.bus import Hooks
from trainbus._errors import ConfigurationError
from trainbus._markers import hookimpl
from trainbus._traits import Traits
from trainbus.inspection import is_automatic


class LossTerms:
    """It is registered only if someone listens. As the innermost wrapper it is under autocast."""

    traits = Traits(order_free=True)

    def __init__(self, hook: Hooks) -> None:
        self._hook = hook

    def fit_start(self, model: Any) -> None:
        if not is_automatic(model):
            raise ConfigurationError(
                "A plugin listens to `loss_terms`, but under manual optimization the step has "
                "used its loss before a term could be added. Add the term in `training_step`."
            )

    @hookimpl(wrapper=True, trylast=True)
    def training_step(
        self, model: Any, batch: Any, batch_idx: int, optimizer_idx: int | None
    ) -> Generator[None, Any, Any]:
        self.fit_start(model)  # The listener may have been attached in mid-run.
        result = yield
        output = result if isinstance(result, Mapping) else {"loss": result}
        loss = output.get("loss")
        if not isinstance(loss, Tensor):
            return result
        for term in self._hook.loss_terms(batch, batch_idx, optimizer_idx, output):
            if not ((isinstance(term, Tensor) and term.numel() == 1) or type(term) in (int, float)):
                raise ConfigurationError(
                    f"A listener of `loss_terms` returned {term!r:.60}. Return one scalar, such "
                    "as a mean over the batch, or None."
                )
            loss = loss + (term.reshape(()) if isinstance(term, Tensor) else term)
        return {**result, "loss": loss} if isinstance(result, Mapping) else loss
