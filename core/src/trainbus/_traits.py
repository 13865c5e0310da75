"""What a plugin tells the core and other plugins about itself."""

import attrs

from trainbus import options


@attrs.frozen(kw_only=True)
class Traits:
    """A plugin declares these as `traits = tb.Traits(...)`. All are off by default.

    Args:
        unique: Whether a trainer may have only one plugin of this class. A string means True,
            and is the error's advice.
        state_optional: A saved state loads whether or not it holds this plugin's, and whether or
            not the plugin is active. That suits a logger.
        state_per_rank: Each rank's state is saved, and not only rank 0's.
        skips_alike: The plugin raises `SkipUpdate` on all ranks or on none, so that the ranks
            need not ask each other.
        latest_metrics_only: Of several steps that logged the same names, `metrics_ready` may give
            the plugin only the last.
        order_free: Its place in the plugin list has no bearing on the result, so nobody need warn.
        standard_updates: Its providers of `optimizer_zero_grad` and `optimizer_step` make one
            update from each window's gradients, as the core's do.
        accumulates_gradients: It sums the gradients itself, and gets `optimizer_step` for every
            batch.
        needs_fixed_window: It cannot follow an accumulation factor that changes during a run.
    """

    unique: bool | str = False
    state_optional: bool = attrs.field(default=False, validator=options.flag())
    state_per_rank: bool = attrs.field(default=False, validator=options.flag())
    skips_alike: bool = attrs.field(default=False, validator=options.flag())
    latest_metrics_only: bool = attrs.field(default=False, validator=options.flag())
    order_free: bool = attrs.field(default=False, validator=options.flag())
    standard_updates: bool = attrs.field(default=False, validator=options.flag())
    accumulates_gradients: bool = attrs.field(default=False, validator=options.flag())
    needs_fixed_window: bool = attrs.field(default=False, validator=options.flag())

    @staticmethod
    def of(plugin: object) -> "Traits":
        """Return a plugin's traits, including any that it declares as plain attributes."""
        declared = getattr(plugin, "traits", None)
        plain = {name: bool(getattr(plugin, name)) for name in PLAIN if hasattr(plugin, name)}
        return attrs.evolve(declared if isinstance(declared, Traits) else Traits(), **plain)

    def __set_name__(self, owner: type, name: str) -> None:
        # Some plugins read each other's traits as plain attributes, so the class gets those too.
        for trait in PLAIN if name == "traits" else ():
            if trait not in vars(owner) and (getattr(self, trait) or hasattr(owner, trait)):
                setattr(owner, trait, getattr(self, trait))


PLAIN = (
    "state_optional", "state_per_rank", "skips_alike", "latest_metrics_only",
    "accumulates_gradients", "needs_fixed_window",
)  # fmt: skip
"""The traits that a plugin may also declare as plain attributes, as in `skips_alike = True`."""
