"""`python -m trainbus`."""

from trainbus_tools.command import main

if __name__ == "__main__":
    raise SystemExit(main())
