"""Keeping a copy of a loader in step with it."""

from collections.abc import Callable


def following(original: object, clone: object) -> Callable[[], None]:
    """Return a function that gives `clone` the attributes that were since set on `original`."""
    seen = dict(getattr(original, "__dict__", {}))

    def follow() -> None:
        for name, value in getattr(original, "__dict__", {}).items():
            if not name.startswith("_") and seen.get(name, seen) is not value:
                seen[name] = vars(clone)[name] = value

    return follow
