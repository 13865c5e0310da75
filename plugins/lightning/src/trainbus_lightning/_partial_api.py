"""The base of classes that have only some attributes of the Lightning class they replace."""

from typing import TYPE_CHECKING, Any, NoReturn


class PartialAPI:
    """Names an attribute that is missing, by the `_path` on which the user reached it."""

    _path = "trainer"

    def _refuse(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`{self._path}.{name}` is not supported by trainbus_lightning. The migration page, "
            "docs/lightning.md, lists what is."
        )

    if not TYPE_CHECKING:  # Otherwise the type checker would accept any misspelt attribute.

        def __getattr__(self, name: str) -> Any:
            if isinstance(own := getattr(type(self), name, None), property):
                return own.fget(self)  # This raises the property's own AttributeError again.
            return self._refuse(name)
