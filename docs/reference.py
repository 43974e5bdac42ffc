"""Writes config.md from the keys' declarations: make docs."""

import sys
from typing import Any

import hydra

from trainers.config.groups import CONF_DIR
from trainers.config.keys import MISSING, Key
from trainers.config.loading import compose
from trainers.config.schema import KEYS, Config

HEAD = """\
# Config reference

`make docs` writes this page from [the keys' declarations](../trainers/config/schema). `--help KEY` explains one key.

"Default" is the value in a plain `python -m trainers`. Where a default [option](running.md) in [`conf/`](../conf) has
set it, "else" gives the value under an option that does not. `--cfg job --resolve` prints the values of any command.
A key that a run would not read is refused: "Needs" says what [the algorithm](extending.md#an-algorithm) and the other
keys must have for it.
"""
TABLE_HEAD = "| Key | Default | Meaning | Must be | Needs |\n|---|---|---|---|---|"


def plain_config() -> Config:
    """Return the config of the command with no arguments, on a machine with no site's file."""
    compose.register()
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return compose.to_config(hydra.compose("config", ["~site"]))


def as_code(value: Any) -> str:
    """Return the value as the command line spells it, or nothing if it is empty."""
    if value in (MISSING, None, "", [], {}):
        return ""
    text = str(value).replace("'", "").replace("True", "true").replace("False", "false").replace("None", "null")
    return f"`{text}`"


def default_cell(declared: Key, plain: Config) -> str:
    used = as_code(declared.value_in(plain))
    otherwise = as_code(declared.default)
    if not otherwise or otherwise == used:
        return used
    return f"{used}, else {otherwise}"


def row(declared: Key, plain: Config) -> str:
    cells = [
        f"`{declared.name}`",
        default_cell(declared, plain),
        declared.description,
        declared.describe_range(),
        declared.describe_needs(),
    ]
    return f"| {' | '.join(cells)} |"


def section(title: str, introduction: str, keys: list[Key], plain: Config) -> str:
    rows = [row(declared, plain) for declared in keys if not declared.is_block]
    return "\n".join([f"\n## {title}\n\n{introduction}\n", TABLE_HEAD, *rows, ""])


def page() -> str:
    plain = plain_config()
    top_level = [declared for name, declared in KEYS.items() if "." not in name]
    sections = [section("The run", "These keys are in no block.", top_level, plain)]
    for block in top_level:
        if block.is_block:
            within = [declared for name, declared in KEYS.items() if name.startswith(f"{block.name}.")]
            sections.append(section(block.name, block.description, within, plain))
    return HEAD + "".join(sections)


if __name__ == "__main__":
    sys.stdout.write(page())
