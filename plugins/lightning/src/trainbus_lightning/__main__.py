"""`python -m trainbus_lightning train.py ARGS` runs a script with Lightning's Trainer replaced."""

import argparse
import runpy
import sys
from pathlib import Path

from trainbus_lightning._install._replacing import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m trainbus_lightning",
        usage="%(prog)s [-m] SCRIPT [ARGS ...]",
        description="Run a Lightning project, unchanged, on the trainbus loop.",
    )
    parser.add_argument("-m", action="store_true", help="take SCRIPT for the name of a module")
    parser.add_argument("script", metavar="SCRIPT", help="what you would give to `python`")
    # Whatever follows the script is the script's own, even `--help` or `--`.
    words = sys.argv[1:]
    ours = 2 if words[:1] == ["-m"] else 1
    given = parser.parse_args(words[:ours])
    script = Path(given.script).absolute()  # The script may change the working folder.
    if not (given.m or script.exists()):
        parser.error(f"there is no file {given.script!r}. For a module, put -m before its name.")
    sys.argv = [given.script, *words[ours:]]
    install()
    if given.m:
        runpy.run_module(given.script, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:  # Python has put the working folder there, and not the script's.
        sys.path[0] = str(script.resolve().parent)
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
