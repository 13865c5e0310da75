"""How long a fit runs, and how much of the data it takes."""

import attrs

from trainbus import options

RULES = {
    "max_epochs": options.count(optional=True),
    "max_steps": options.count(optional=True),
    "validate_every": options.count(least=1, optional=True),
    "limit_train_batches": options.count(least=1, optional=True),
    "limit_val_batches": options.count(optional=True),
    "fast_dev_run": options.Rule(
        lambda value: isinstance(value, bool) or options.count().accepts(value),
        "True, or a whole number of batches",
    ),
}


@attrs.define(eq=False)
class Limits:
    """The trainer's limits. The loops read them each time, so a hook may change them."""

    max_epochs: int | None
    max_steps: int | None
    validate_every: int | None
    limit_train_batches: int | None
    limit_val_batches: int | None
    fast_dev_run: bool | int

    def check(self) -> None:
        for name, rule in RULES.items():
            rule.check(getattr(self, name), name)

    def batches(self, stage: str) -> int | None:
        """Return the most batches that `stage` takes from one loader."""
        limit = {"train": self.limit_train_batches, "validate": self.limit_val_batches}.get(stage)
        if self.fast_dev_run:
            return int(self.fast_dev_run) if limit is None else min(int(self.fast_dev_run), limit)
        return limit
