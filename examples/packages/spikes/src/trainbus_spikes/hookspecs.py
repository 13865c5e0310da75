"""The hook that this package adds."""

import trainbus as tb


@tb.hookspec
def loss_spike(loss: float, usual: float) -> None:
    """A batch's loss is far above the usual one. Its update has not been applied yet."""
