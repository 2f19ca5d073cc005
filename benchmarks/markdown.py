"""Prints results as docs/figures.md has them."""

from collections.abc import Iterable, Sequence


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], *remarks: str) -> None:
    """Each row is printed as it comes, so that a run that is cut short keeps what it has."""
    print(f"### {title}\n", _line(header), "|---" * len(header) + "|", sep="\n", flush=True)
    for row in rows:
        print(_line(row), flush=True)
    print(flush=True)
    if remarks:
        print(*remarks, "", sep="\n", flush=True)


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
