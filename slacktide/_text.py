"""Keeps other people's text from steering a terminal or forging a line."""


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out as in Python."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
