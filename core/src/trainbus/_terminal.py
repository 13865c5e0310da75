"""Showing text that other packages wrote."""


def printable(text: object) -> str:
    """Spell out control characters, so that the text cannot steer the terminal or forge a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
