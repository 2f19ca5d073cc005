"""Keeps other people's text from steering a terminal or forging a line."""


def is_utf8(text: str) -> bool:
    """Python keeps the other bytes of arguments, variables and file names as lone surrogates."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out as in Python."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: object) -> str:
    """A bad value as an error message repeats it: in quotes, and not at any length."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:60] + "...")
