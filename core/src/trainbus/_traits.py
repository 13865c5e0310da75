"""What a plugin tells the core and other plugins about itself."""

from typing import Any

import attrs

from trainbus import options


def _flag() -> bool:
    return attrs.field(default=False, validator=options.flag())


@attrs.frozen(kw_only=True)
class Traits:
    """A plugin declares these as `traits = tb.Traits(...)`. All are off by default.

    Args:
        unique: Whether a trainer may have only one plugin of this class. A string means True,
            and is the error's advice.
        state_optional: A saved state loads whether or not it holds this plugin's, and whether or
            not the plugin is active. That suits a logger.
        state_per_rank: Its state is a rank's own. On another number of ranks, only rank 0 loads it.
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
        window_by_epoch: Its `window_size` depends on the epoch alone, though it asks for `trainer`
            or `model`.
        essential: It is in every trainer, so a run's summary and its record leave it out.
        optimizes: It runs automatic optimization.
        joins_ranks: It is a distributed strategy.
        holds_weights: It keeps the weights and the gradients in buffers of its own, so that other
            plugins can neither reach them nor put them back.
        compiles: It compiles the steps.
        autocasts: It runs the steps under autocast.
        scales_loss: It scales the loss, so that gradients in fp16 keep their range.
        weighs_loss: It gives each batch its "loss_weight".
        clips: It only clips the gradients, by its attributes `norm`, `norm_type` and `value`. A
            plugin that `holds_weights` may do that in its place.
        keeps_validation_writes: What validation writes to the model's buffers is to stay.
        module_attributes: The attributes that it sets on the model's modules, which no undo may
            touch.
    """

    unique: bool | str = False
    state_optional: bool = _flag()
    state_per_rank: bool = _flag()
    skips_alike: bool = _flag()
    latest_metrics_only: bool = _flag()
    order_free: bool = _flag()
    standard_updates: bool = _flag()
    accumulates_gradients: bool = _flag()
    needs_fixed_window: bool = _flag()
    window_by_epoch: bool = _flag()
    essential: bool = _flag()
    optimizes: bool = _flag()
    joins_ranks: bool = _flag()
    holds_weights: bool = _flag()
    compiles: bool = _flag()
    autocasts: bool = _flag()
    scales_loss: bool = _flag()
    weighs_loss: bool = _flag()
    clips: bool = _flag()
    keeps_validation_writes: bool = _flag()
    module_attributes: tuple[str, ...] = ()

    def has(self, trait: str) -> bool:
        """Return whether the trait of this name is set. An unknown name is an error."""
        options.choice(*attrs.fields_dict(Traits)).check(trait, "trait")
        return bool(getattr(self, trait))

    @staticmethod
    def of(plugin: object) -> "Traits":
        """Return a plugin's traits, including any that it declares as plain attributes."""
        declared = getattr(plugin, "traits", None)
        own = declared if isinstance(declared, Traits) else _NONE
        plain: dict[str, Any] = {
            name: bool(getattr(plugin, name)) for name in PLAIN if hasattr(plugin, name)
        }
        return attrs.evolve(own, **plain) if plain else own


_NONE = Traits()
PLAIN = (
    "state_optional", "state_per_rank", "skips_alike", "latest_metrics_only",
    "accumulates_gradients", "needs_fixed_window",
)  # fmt: skip
"""The traits that a plugin may also declare as plain attributes, as in `skips_alike = True`."""
