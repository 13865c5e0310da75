"""Reading what was typed as the type of its argument. Files and options both come through here."""

import collections
import contextlib
import copy
import datetime
import enum
import functools
import importlib
import inspect
import os
import re
import types
import typing
from collections import abc
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from jsonargparse.typing import get_registered_type

import trainbus as tb
from trainbus_config import _hints, _plain
from trainbus_config._classes import find, is_meant_itself, makes
from trainbus_config._credentials import REMOVED
from trainbus_config._hints import NONE, Data, class_of, is_a, members_of
from trainbus_config._mistakes import MismatchError, WrongTypeError, refuse_unknown, section, shown
from trainbus_config._scalars import Bracketed, Reading, Unquoted, is_none, reading_of
from trainbus_config._signatures import (
    EMPTY,
    Parameter,
    path_of,
    signature_of,
)

CLASS_KEYS = ("class_path", "init_args", "dict_kwargs")
_SEQUENCES: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection), list),
    **dict.fromkeys((abc.Reversible, abc.Container), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **{kind: kind for kind in (tuple, frozenset, collections.deque)},
}
_MAPPINGS: dict[Any, Any] = {
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
    **{kind: kind for kind in (collections.OrderedDict, types.MappingProxyType)},
}
_UNTYPED = (Any, Data)
_VERSION = re.compile(r"[0-9]++\.[0-9]+0")  # As a number, 1.10 would lose its last digit.


class Value(NamedTuple):
    """A checked value: the plain data to save for it, and a function that builds it anew."""

    data: Any
    build: Callable[[], Any]


def read_arguments(
    factory: Any, given: Mapping[str, Any], key: str, skip: Collection[str] = (), like: Any = None
) -> dict[str, Value]:
    """Check the arguments for `factory`, and add each default that a file can hold.

    Args:
        factory: A class or a function.
        given: The arguments as they were typed.
        key: The dotted key of `given`, for messages.
        skip: Arguments that a config may not give.
        like: An instance, whose fields replace the class's defaults.
    """
    signature = signature_of(factory)
    parameters = {n: p for n, p in signature.parameters.items() if n not in skip}
    if signature.is_open:
        parameters |= {str(name): Parameter() for name in given if name not in parameters}
    refuse_unknown(given, parameters, f"{key}.")
    values = {}
    for name, declared in parameters.items():
        parameter = declared._replace(default=getattr(like, name, declared.default))
        if name in given:
            values[name] = read_argument(given[name], parameter, f"{key}.{name}")
        elif parameter.default is EMPTY and NONE in members_of(parameter.hint):
            values[name] = _constant(None)
        elif parameter.default is EMPTY and _hints.is_record(parameter.hint):
            values[name] = _read({}, parameter.hint, f"{key}.{name}")
        elif parameter.default is EMPTY:
            raise MismatchError(
                f"`{key}.{name}` has no default. Give {_hints.described(parameter.hint)} for it."
            )
        elif not name.startswith("_") and (value := default_of(parameter)):
            values[name] = value
    return values


def data_of(values: Mapping[str, Value]) -> dict[str, Any]:
    return {name: value.data for name, value in values.items()}


def built(values: Mapping[str, Value]) -> dict[str, Any]:
    return {name: value.build() for name, value in values.items()}


def default_of(parameter: Parameter) -> Value | None:
    """Return the default, unless it is an object. A later run gets that from the signature."""
    with contextlib.suppress(_plain.NoPlainFormError, tb.ConfigurationError):
        return read_argument(_plain.as_typed(_plain.plain(parameter.default)), parameter, "")
    return None


def read_argument(given: Any, parameter: Parameter, key: str) -> Value:
    hint, default = parameter.hint, parameter.default
    if default is None and is_none(given):
        return _constant(None)
    if _names_default_class(given, hint, default):
        return _constant(default, str(given))
    errors = []
    for attempt in _attempts(given, hint, default):
        try:
            value = _read(given, attempt, key, default)
        except MismatchError as error:
            errors.append((attempt is not Any, error))
            continue
        return _or_default(value, default)
    with contextlib.suppress(tb.ConfigurationError, _plain.NoPlainFormError):
        # A default need not suit its own annotation, as in `size: int = "auto"`.
        if _plain.same(data := _read(given, Data, key).data, _plain.plain(default)):
            return Value(data, lambda: _copied(default))
    raise min(errors, key=lambda pair: pair[0])[1]


def _names_default_class(given: Any, hint: Any, default: Any) -> bool:
    """With `act: Callable = nn.ReLU`, the default's name means the class, and not an instance."""
    factories = filter(None, map(_hints.factory_of, members_of(hint)))
    return (
        inspect.isclass(default)
        and any(members_of(factory.returns) == [Any] for factory in factories)
        and _plain.same(_plain.plain(given), path_of(default))
    )


def _copied(default: Any) -> Any:
    try:
        return copy.deepcopy(default)
    except TypeError:  # A read-only mapping can neither be copied nor changed.
        return default


def _attempts(given: Any, hint: Any, default: Any) -> list[Any]:
    """Without a type, the default's type says that `no` is a flag, or that a list is a tuple."""
    if default is None or default is EMPTY or members_of(hint) != [Any]:
        return [hint]
    kind = abc.Callable if inspect.isroutine(default) else type(default)
    if kind is str and isinstance(given, str) and _VERSION.fullmatch(given):
        return [str]
    return [kind, Any] if hint is EMPTY and kind not in (str, dict, list) else [Any, kind]


def _or_default(value: Value, default: Any) -> Value:
    """Let the default's own data stand for the default, since YAML has no tuples or paths."""
    is_recipe = isinstance(default, dict) and "class_path" in default
    if not (is_recipe or isinstance(default, str)):
        with contextlib.suppress(_plain.NoPlainFormError):
            if repr(value.data) == repr(_plain.plain(default)):
                return Value(value.data, lambda: _copied(default))
    return value


def _read(given: Any, hint: Any, key: str, default: Any = None) -> Value:
    members = members_of(hint)
    try:
        if isinstance(given, Bracketed):
            value = _bracketed(given, members, key)
        elif isinstance(given, (dict, list)):
            value = _first(members, lambda member: _collection(given, member, key, default))
        else:
            value = _single(given, members, key)
    except WrongTypeError:
        advice = ", or put it in quotes if it is text" if str in members else ""
        raise MismatchError(
            f"`{key}` is {shown(given, key)}, which has the wrong type. "
            f"Give {_hints.described(hint)}{advice}."
        ) from None
    _check_constraints(value, hint, key)
    return value


def _first(members: Iterable[Any], read: Callable[[Any], Value]) -> Value:
    """Return the value as the first type that it suits, or raise the most telling error."""
    errors: list[MismatchError] = []
    for member in sorted(members, key=lambda member: member in _UNTYPED):
        try:
            return read(member)
        except MismatchError as error:
            errors += [] if isinstance(error, WrongTypeError) else [error]
    raise errors[0] if errors else WrongTypeError


def _constant(value: Any, data: Any = EMPTY) -> Value:
    return Value(value if data is EMPTY else data, lambda: value)


def _check_constraints(value: Value, hint: Any, key: str) -> None:
    """Apply the limits in an annotation such as pydantic's `PositiveInt`."""
    for part in (hint, *get_args(hint)) if isinstance(value.data, (int, float, str)) else ():
        notes = get_args(part)[1:] if get_origin(part) is Annotated else ()
        checked = any(type(n).__module__.startswith(("pydantic", "annotated_types")) for n in notes)
        if checked and type(value.data) in members_of(part):
            try:
                importlib.import_module("pydantic").TypeAdapter(part).validate_python(value.data)
            except ValueError as error:
                raise MismatchError(f"`{key}`: {error.errors()[0]['msg']}.") from None  # type: ignore[attr-defined]


def _bracketed(given: Bracketed, members: list[Any], key: str) -> Value:
    def read(member: Any) -> Value:
        if given.items is None and member in _UNTYPED:
            raise MismatchError(
                f"`{key}` is {shown(given, key)}, which starts as a list but is not one. Mend "
                f"it, or give text in quotes, as in --{key}=\"'...'\"."
            )
        if given.items is None:
            raise WrongTypeError
        return _collection(given.items, member, key)

    try:
        return _first(members, read)
    except WrongTypeError:
        return _first(members, lambda member: _text(str(given), member, key))


def _single(given: str | None, members: list[Any], key: str) -> Value:
    if is_none(given) and any(member in (NONE, *_UNTYPED) for member in members):
        return _constant(None)
    if given is None:
        raise WrongTypeError
    reading = reading_of(given)
    number = None if reading is None else _number(reading, members)
    unquoted = reading if isinstance(given, Unquoted) else None
    if unquoted and number and not unquoted.doubtful:
        return number
    if unquoted and not unquoted.doubtful and isinstance(unquoted.value, bool) and members != [str]:
        # `start_from: false` must not become a path, which Python would take for true.
        members = [member for member in members if _is_choice(member)]
    try:
        text = _first(members, lambda member: _text(str(given), member, key))
    except MismatchError:
        if number is None:
            raise
        return number
    if unquoted and (number or (unquoted.value is None and any(m in _UNTYPED for m in members))):
        with contextlib.suppress(MismatchError):
            return _first(filter(_is_choice, members), lambda m: _text(str(given), m, key))
        typed = shown(given, key)
        other = "a smaller number" if number is None else shown(number.data, key).lower()
        raise MismatchError(
            f"`{key}` is {typed}, which may or may not be text. Write {other}, or for text "
            f"'{typed}' in quotes (as an option, \"'{typed}'\")."
        )
    return text


def _is_choice(member: Any) -> bool:
    return get_origin(member) is Literal or is_a(member, enum.Enum)


def _number(reading: Reading, members: list[Any]) -> Value | None:
    """Return the flag or the number, if one of the types takes it."""
    if (value := reading.value) is None:
        return None
    if any(member in (type(value), Literal[value], *_UNTYPED) for member in members):
        return _constant(value)
    return _constant(float(value)) if type(value) is int and float in members else None


def _text(text: str, member: Any, key: str) -> Value:
    kind = class_of(member)
    if kind in (str, os.PathLike, *_UNTYPED):
        return _constant(text)
    if kind is Literal:
        choice = get_args(member)[0]
        if text == (choice.name if isinstance(choice, enum.Enum) else choice):
            return _constant(choice, text)
    elif is_a(kind, enum.Enum):
        if text in kind.__members__:
            return _constant(kind[text], text)
    elif convert := _converter(kind):
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            value = convert(text)
            is_number = isinstance(value, (int, float))
            data = _plain.plain(value) if is_number else text
            return _constant(value, REMOVED if kind.__name__ == "SecretStr" else data)
    elif kind not in (NONE, bool, int, float, *_SEQUENCES, *_MAPPINGS):
        return _object({"class_path": text}, member, key, is_name=True)
    raise WrongTypeError


def _converter(kind: Any) -> Callable[[str], Any] | None:
    """Return the function that makes a path, a date, a duration or the like from text."""
    if kind in (datetime.date, datetime.datetime, datetime.time):
        return typing.cast("Callable[[str], Any]", kind.fromisoformat)
    registered = get_registered_type(kind)
    return None if registered is None else registered.deserializer


def _collection(given: Any, member: Any, key: str, default: Any = None) -> Value:
    kind = class_of(member)
    if isinstance(given, list):
        if is_a(kind, tuple) and _hints.is_record(kind) and len(given) <= len(kind._fields):
            return _record(dict(zip(kind._fields, given, strict=False)), kind, key, None)
        return _sequence(given, member, key)
    if kind is Any and "class_path" in given and given.keys() <= set(CLASS_KEYS):
        return _object(given, Any, key)
    if kind in (*_MAPPINGS, *_UNTYPED) or hasattr(kind, "__required_keys__"):
        return _mapping(given, member, key)
    if kind in (NONE, Literal, bool, int, float, str, type, *_SEQUENCES) or _converter(kind):
        raise WrongTypeError
    if _hints.is_record(kind) and not given.keys() & set(CLASS_KEYS):
        return _record(given, kind, key, default if isinstance(default, kind) else None)
    return _object(given, member, key, default=default)


def _sequence(given: list[Any], member: Any, key: str) -> Value:
    kind, hints = class_of(member), get_args(member)
    if kind not in (*_SEQUENCES, *_UNTYPED):
        raise WrongTypeError
    if kind is not tuple or not hints or hints[-1] is ...:
        hints = (hints[0] if hints else Any if kind is Any else Data,) * len(given)
    if len(hints) != len(given):
        raise MismatchError(f"`{key}` has {len(given)} items. Give {len(hints)}.")
    items = [_read(item, hints[index], f"{key}[{index}]") for index, item in enumerate(given)]
    make = _SEQUENCES.get(kind, list)
    return Value([item.data for item in items], lambda: make(item.build() for item in items))


def _mapping(given: dict[str, Any], member: Any, key: str) -> Value:
    kind = class_of(member)
    keys, values = Data, Any if kind is Any else Data
    fields: dict[str, Any] = {}
    if hasattr(kind, "__required_keys__"):  # It is a TypedDict.
        fields = typing.get_type_hints(kind)
        refuse_unknown(given, fields, f"{key}.")
        if missing := kind.__required_keys__ - given.keys():
            raise MismatchError(f"`{key}.{min(missing)}` has no default. Give it.")
    elif get_args(member):
        keys, values = get_args(member)
    pairs = [
        (
            _key(name, keys, f"{key}.{name:.100}"),
            _read(item, fields.get(name, values), f"{key}.{name:.100}"),
        )
        for name, item in given.items()
    ]
    data = {name.data: item.data for name, item in pairs}
    if len(data) < len(pairs):
        raise MismatchError(f"`{key}` has two keys that mean the same. Keep one.")
    make = _MAPPINGS.get(kind, dict)
    return Value(data, lambda: make({name.build(): item.build() for name, item in pairs}))


def _key(name: str, hint: Any, key: str) -> Value:
    """Read a mapping's key. Unless its type says otherwise, a word such as `on` is a name."""
    members = members_of(hint)
    takes_text = any(member in (str, *_UNTYPED) for member in members)
    if members == [str] or (takes_text and name.lower() in ("yes", "no", "on", "off", "none")):
        return _constant(str(name))
    return _read(None if isinstance(name, Unquoted) and name == "null" else name, hint, key)


def _record(given: dict[str, Any], kind: type, key: str, like: Any) -> Value:
    values = read_arguments(kind, given, key, like=like)
    kept = {n: getattr(like, n) for n in signature_of(kind).parameters if hasattr(like, n)}
    return Value(data_of(values), lambda: kind(**kept | built(values)))


def _object(
    given: dict[str, Any], member: Any, key: str, default: Any = None, *, is_name: bool = False
) -> Value:
    """Read a `class_path` with its `init_args`, or with `is_name` only something's name."""
    factory = _hints.factory_of(member)
    bases = [class_of(m) for m in members_of(member if factory is None else factory.returns)]
    if not given.keys() & set(CLASS_KEYS):
        given = {"init_args": given}
    refuse_unknown(given, CLASS_KEYS, f"{key}.")
    implied = default.get("class_path") if isinstance(default, dict) else path_of(default)
    if implied is None and bases[0] is not Any:
        implied = path_of(bases[0])
    path, target = find(given.get("class_path", implied), bases[0], key)
    if is_name and is_meant_itself(target, member):
        return _constant(target, path)
    is_product = any(base is not Any and makes(target, base) for base in bases)
    suits = (
        is_product or member is Any or (factory and (Any in bases or makes(target, abc.Callable)))
    )
    if not (callable(target) and suits) or inspect.isabstract(target):
        raise MismatchError(
            f"`{key}` names {path}, which has the wrong type. Give {_hints.described(member)}."
        )
    later = factory if is_product else None  # The model calls it, as with an optimizer's class.
    skip = list(signature_of(target).parameters)[: later.positional] if later else []
    try:
        named, extra = (section(given, name, f"{key}.") for name in CLASS_KEYS[1:])
        known = {n: v for n, v in extra.items() if n in signature_of(target).parameters}
        values = read_arguments(target, named | known, f"{key}.init_args", skip)
        others = _read({n: v for n, v in extra.items() if n not in known}, dict, key)
    except MismatchError as error:  # The class is right, so the rest of a union need not be tried.
        raise tb.ConfigurationError(str(error)) from None
    data = {"class_path": path, "init_args": data_of(values), "dict_kwargs": others.data}
    call = functools.partial(functools.partial, target) if later else target
    return Value(
        {name: part for name, part in data.items() if part},
        lambda: call(**built(values), **others.build()),
    )
