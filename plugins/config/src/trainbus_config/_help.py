"""What the docstrings say of a config's keys, for `--help` and `--print_config`."""

import argparse
import inspect
import json
from collections.abc import Iterable, Mapping

from trainbus_config._hints import described
from trainbus_config._job import PARTS, SEED, Call, parameters_of
from trainbus_config._signatures import EMPTY, Parameter
from trainbus_config._values import default_of

_CLASS_PATH = "The class of the {}, or a function that returns it, as `module.Name`."
_GENERAL = {
    "seed": SEED,
    **{f"{part}.class_path": Parameter(str, doc=_CLASS_PATH.format(part)) for part in PARTS},
}


def comments(calls: Iterable[Call]) -> dict[str, str]:
    """Return each dotted key's description."""
    found = _GENERAL | {key: p for call in calls for key, p in parameters_of(call).items()}
    return {key: parameter.doc for key, parameter in found.items() if parameter.doc}


def help_text(stage: str, summary: str, calls: Iterable[Call], own: Mapping[str, str]) -> str:
    """Return the help. `own` describes the command's own options, such as `--weights PATH`."""
    parser = argparse.ArgumentParser(
        prog=f"trainbus {stage}", description=summary,
        usage="%(prog)s CONFIG.yaml... [--KEY=VALUE]... [--print_config]",
        epilog="Later files win, and options win over files. --model.NAME is short for "
        "--model.init_args.NAME. With a config, this help has its classes' options too.",
    )  # fmt: skip
    for usage, text in own.items():
        option, _, value = usage.partition(" ")
        if value:
            parser.add_argument(option, metavar=value, help=text)
        else:
            parser.add_argument(option, action="store_true", help=text)
    for key, parameter in _GENERAL.items():
        parser.add_argument(f"--{key}", metavar="VALUE", help=_line(parameter))
    for call in calls:
        about = (inspect.getdoc(call.factory) or "").partition("\n")[0]
        group = parser.add_argument_group(call.key, about)
        for key, parameter in parameters_of(call).items():
            group.add_argument(f"--{key}", metavar="VALUE", help=_line(parameter))
    return parser.format_help()


def _line(parameter: Parameter) -> str:
    notes = [described(parameter.hint)]
    if parameter.default is EMPTY:
        notes.append("required")
    elif default := default_of(parameter):
        notes.append(f"default: {json.dumps(default.data)}")
    return f"{parameter.doc or ''} ({'; '.join(notes)})".replace("%", "%%")
