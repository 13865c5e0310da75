"""The base of classes that have only some attributes of the Lightning class they replace."""

from typing import TYPE_CHECKING, Any, ClassVar, NoReturn


class PartialAPI:
    """Names an attribute that is missing, by the `path` on which the user reached it."""

    _path: ClassVar[str]

    def __init_subclass__(cls, path: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._path = path or cls._path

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
