"""Writes config.md from the schema: make docs."""

import ast
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from omegaconf import MISSING

from trainers.config import schema
from trainers.config.checks import RULES
from trainers.config.relevance import KINDS, readers_of

HEAD = """\
# Config reference

`make docs` writes this page from [the schema](../trainers/config/schema.py). Each [group's](running.md) options, in
[`conf/`](../conf), set some of these keys, and `--cfg job --resolve` prints the values of a command. Under "For",
`group` stands for GRPO, DAPO and their kin; a key that a run would not read is refused.
"""


def comments(block: Any) -> dict[str, str]:
    """Of each field: those in its lines, and those just above them."""
    lines, found = inspect.getsource(block).splitlines(), {}
    body: Any = ast.parse("\n".join(lines)).body[0]
    start = body.lineno
    for node in (node for node in body.body if isinstance(node, ast.AnnAssign)):
        said = (line.partition("  # ")[2] for line in lines[start : node.end_lineno])
        found[ast.unparse(node.target)] = " ".join(text for text in said if text and not text.startswith("type:"))
        start = node.end_lineno
    return found


def rows(block: Any, prefix: str) -> Iterator[str]:
    meanings, values = comments(block), block()
    for field in dataclasses.fields(block):
        key = prefix + field.name
        if inner := [kind for kind in getattr(field.type, "__args__", [field.type]) if dataclasses.is_dataclass(kind)]:
            yield from rows(inner[0], f"{key}.") if prefix else ()
            continue
        value, readers = getattr(values, field.name), readers_of(key)
        default = "" if value in (MISSING, None, "", [], {}) else f"`{str(value).lower()}`"
        kinds = "" if readers == KINDS else ", ".join(sorted(readers))
        yield f"| `{key}` | {default} | {meanings[field.name]} | {RULES.get(key, [''])[0]} | {kinds} |"


def page() -> str:
    blocks = {field.name: field.type for field in dataclasses.fields(schema.Config)}
    tables = {"The run": rows(schema.Config, "")}
    tables |= {name: rows(block, f"{name}.") for name, block in blocks.items() if dataclasses.is_dataclass(block)}
    header = "| Key | Default | Meaning | Must be | For |\n|---|---|---|---|---|"
    return HEAD + "".join("\n".join([f"\n## {title}\n", header, *table, ""]) for title, table in tables.items())


if __name__ == "__main__":
    sys.stdout.write(page())
