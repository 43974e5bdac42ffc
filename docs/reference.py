"""Writes config.md from the keys' declarations: make docs."""

import sys
from collections import defaultdict
from typing import Any

import hydra

from trainers.config.groups import CONF_DIR, groups, option_values
from trainers.config.keys import MISSING, Key
from trainers.config.loading import compose
from trainers.config.schema import KEYS, Config

HEAD = """\
# Config reference

`make docs` writes this page from [the keys' declarations](../trainers/config/schema). `--help KEY` explains one key,
and `--cfg job --resolve` prints the values of any command.

The first default is that of a plain `python -m trainers`. Those that follow hold with other data, or under the
[options](running.md) that they name. The embedded task's learning rate and response length are only for the default
model. An empty cell means unset.

A key is refused if the run lacks what it needs. RL and distillation have *a sampler*, GRPO's family has *a group
baseline*, pretraining has *rows of documents*, and `algo=custom` has *your own module*.
"""
COLUMNS = ("Key", "Default", "Meaning", "Must be", "Needs")

# These keys only record which option was chosen, so their values under the others say nothing.
LABELS = (".name", "._target_", ".kind", ".default_lr", "data.source", "reward.is_fallback")
# The options that change other keys than their labels, beside the algorithms.
OPTIONS = ("data=gsm8k", "data=megatron", "optim=adamw_8bit", "optim=muon", "rollout=vllm")
PROFILE_KEYS = {f"hw.{name}" for profile in groups()["hw"] for name in option_values("hw", profile)}
LANGUAGE_MODEL = "a language model"


class Defaults:
    """The values that commands really have, which the files in conf/ decide together with the declarations."""

    def __init__(self) -> None:
        self._plain = composed()
        self._own_data = composed("data=file")
        self._by_option = {f"algo={algo}": composed("data=file", f"algo={algo}") for algo in groups()["algo"][1:]}
        for option in OPTIONS:
            others = ["algo=pretrain"] if option == "data=megatron" else []
            self._by_option[option] = composed("data=file", *others, option)

    def describe(self, declared: Key) -> str:
        if declared.name == "train.micro_tokens":
            on_cpu, on_gpu = (option_values("hw", profile)["micro_tokens"] for profile in ("cpu", "cuda1"))
            return f"`{on_cpu}` on a CPU; `{on_gpu}` on an accelerator"
        if declared.name in PROFILE_KEYS:
            return "the profile's"
        if declared.name == "model.shape":
            return "the preset's"

        plain = as_code(declared.value_in(self._plain))
        if declared.name.endswith(LABELS) or declared.name.startswith("algo.needs."):
            return plain
        usual = as_code(declared.value_in(self._own_data))
        cases = [f"{usual or 'unset'} with other data"] if usual != plain else []
        for value, options in self._other_values(declared, usual).items():
            cases.append(f"{value or 'unset'} under {', '.join(options)}")
        return "; ".join([plain or "unset", *cases]) if cases else plain

    def _other_values(self, declared: Key, usual: str) -> dict[str, list[str]]:
        """Return the options under which the key applies and has another value, by that value."""
        options_by_value = defaultdict(list)
        for option, config in self._by_option.items():
            group, _, name = option.partition("=")
            may_set_it = group == "algo" or declared.name.startswith(f"{group}.")
            applies = all(config.algo.needs.includes(need) for need in declared.needs or ())
            value = as_code(declared.value_in(config))
            if may_set_it and applies and value != usual:
                options_by_value[value].append(name)
        return options_by_value


def composed(*overrides: str) -> Config:
    """Return the config of a command, on a machine with no site's file."""
    compose.register()
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return compose.to_config(hydra.compose("config", ["~site", *overrides]))


def as_code(value: Any) -> str:
    """Return the value as the command line spells it, or nothing if it is empty."""
    if value in (MISSING, None, "", [], {}):
        return ""
    text = str(value).replace("'", "").replace("True", "true").replace("False", "false").replace("None", "null")
    return f"`{text}`"


def needs_of(declared: Key) -> list[str]:
    return [need for need in declared.describe_needs().split("; ") if need]


def section(title: str, introduction: str, keys: list[Key], defaults: Defaults) -> str:
    """Return a block's table. What all of its keys need is said once, above it."""
    keys = [declared for declared in keys if not declared.is_block]
    stated = [need for need in needs_of(keys[0]) if all(need in needs_of(declared) for declared in keys)]
    if stated:
        introduction += f" These keys need {' and '.join(stated)}."
    if title in ("model", "data"):
        for_modules = [f"`{declared.name}`" for declared in keys if declared.needs in ((), ("own_module",))]
        introduction += f" Under `algo=custom`, only {', '.join(for_modules)} apply."
        stated.append(LANGUAGE_MODEL)

    rows = []
    for declared in keys:
        needs = "; ".join(need for need in needs_of(declared) if need not in stated)
        default = defaults.describe(declared)
        rows.append([f"`{declared.name}`", default, declared.description, declared.describe_range(), needs])
    return f"\n## {title}\n\n{introduction}\n\n{table(rows)}"


def table(rows: list[list[str]]) -> str:
    """Return the rows under their header, without a last column that is empty."""
    width = len(COLUMNS) if any(row[-1] for row in rows) else len(COLUMNS) - 1
    header, *body = (f"| {' | '.join(row[:width])} |\n" for row in [COLUMNS, *rows])
    return "".join([header, "|---" * width + "|\n", *body])


def page() -> str:
    defaults = Defaults()
    top_level = [declared for name, declared in KEYS.items() if "." not in name]
    sections = [section("The run", "These keys are in no block.", top_level, defaults)]
    for block in top_level:
        if block.is_block:
            within = [declared for name, declared in KEYS.items() if name.startswith(f"{block.name}.")]
            sections.append(section(block.name, block.description, within, defaults))
    return HEAD + "".join(sections)


if __name__ == "__main__":
    sys.stdout.write(page())
