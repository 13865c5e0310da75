"""Generated training runs."""

from typing import Any

from trainbus._bus.discovery import AVAILABLE, Catalogue
from trainbus_tools.testing._run import Batch, Run

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "trainbus.testing needs hypothesis, which the `testing` extra brings. Run "
        "`pip install hypothesis`.",
        name="hypothesis",
    ) from error


def runs() -> st.SearchStrategy[Run]:
    """Return a hypothesis strategy of valid runs under automatic optimization.

    It draws accumulation and fp16 if their plugins are installed.
    """
    return _runs(frozenset(Catalogue().names(AVAILABLE)))


@st.composite
def _runs(draw: st.DrawFn, installed: frozenset[str]) -> Run:
    def one_of(*choices: Any) -> Any:
        return st.sampled_from(choices)

    count, separate = draw(st.integers(1, 3)), draw(st.booleans())
    kinds = ["sgd", "adam", "lbfgs"] if separate or count == 1 else ["sgd", "adam"]
    optimizers = tuple(draw(one_of(*kinds)) for _ in range(count))
    replays = "lbfgs" in optimizers
    guard = draw(one_of(None, "skip", *["fp16"] * ("precision" in installed and not replays)))
    batch = st.builds(
        Batch,
        st.integers(1, 4),
        one_of(None, None, 0, 0.5, 1, 3, 40),
        one_of(*["trains"] * 5, "skipped", *["overflows"] * (guard is not None)),
    )
    schedules = st.dictionaries(st.integers(0, 2), st.integers(1, 4), min_size=1)
    return Run(
        batches=tuple(draw(st.lists(batch, min_size=1, max_size=8))),
        sized=draw(st.booleans()),
        epochs=draw(st.integers(1, 3)),
        accumulate=draw(schedules) if "accumulate" in installed else {},
        optimizers=optimizers,
        separate=separate,
        guard=guard,
        # Clipped gradients ruin LBFGS's curvature estimate, and it then diverges chaotically.
        clip=draw(st.booleans()) and not replays,
        limit=draw(st.none() | st.integers(1, 8)),
        max_steps=draw(st.none() | st.integers(1, 10)),
        validate_every=draw(st.none() | st.integers(1, 3)),
    )
