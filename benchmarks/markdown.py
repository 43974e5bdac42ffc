"""Markdown tables, in which the benchmarks print their results."""


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*names: object) -> str:
    """Return a table's first row, and the rule under it."""
    return f"{row(*names)}\n{'|---' * len(names)}|"
