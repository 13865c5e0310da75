"""`python -m trainbus`."""

from trainbus._command import main

if __name__ == "__main__":
    raise SystemExit(main())
