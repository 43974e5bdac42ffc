"""The command line as people type it, sorted into Hydra's flags, overrides and a run's folder."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainers.config.errors import ConfigError
from trainers.config.loading.grammar import key_of, quoted, shown, to_override
from trainers.config.loading.other_trainers import refuse_their_keys
from trainers.config.schema import COMMANDS
from trainers.config.secrets.detection import HIDDEN

# The variables of launch scripts. They beat the config files and yield to the command line.
VARIABLES = {
    "NPROC": "hw.devices",
    "PYTHON": "launcher.python",
    "OUTPUT_DIR": "output_dir",
    "MASTER_PORT": "launcher.port",
    "NCCL_TIMEOUT_MIN": "hw.timeout_minutes",
    "TENSORBOARD_LOG_PATH": "logger.tensorboard.dir",
}

# `export` takes the keys of its block by their last names.
EXPORT_KEYS = ("to", "dtype", "merge", "hub", "private")

_RESUME = "resume"  # It is `train`, from a run's stored config.
_NEED_A_RUN = (_RESUME, "export")
_TAKE_A_RUN = (*_NEED_A_RUN, "evaluate", "preview")
_ACCEPTANCE = "--acceptance"
_IMPLIED_BY_COMMAND = {"tokenize": ["algo=pretrain", "data=file"]}
_CONFIG_FLAGS = ("--config-path", "--config-name", "--config-dir", "-cp", "-cn", "-cd")
_FLAGS_WITH_VALUE = (*_CONFIG_FLAGS, "--cfg", "--package", "--info", "-c", "-p", "-i")


@dataclass
class Arguments:
    """A command line, sorted into what Hydra is given."""

    flags: list[str]  # Hydra's own
    overrides: list[str]
    is_acceptance: bool = False
    run: str | None = None  # The folder whose stored config the command starts from.
    step: int | None = None  # Which of that run's checkpoints.


def parse(argv: Sequence[str]) -> Arguments:
    """Return the arguments. Unlike Hydra, this takes flags anywhere, `--key=value`, and text without quotes."""
    refuse_their_keys(argv)
    arguments = Arguments(flags=[], overrides=[], is_acceptance=_ACCEPTANCE in argv)
    argv = [word for word in argv if word != _ACCEPTANCE]
    sweep = "-m" in argv or "--multirun" in argv
    argv = _take_run(argv, arguments)
    for previous, word in itertools.pairwise(["", *argv]):
        key, equals, value = word.partition("=")
        is_flag = word.startswith("-") and (not equals or key in _FLAGS_WITH_VALUE)
        is_value_of_flag = previous in _FLAGS_WITH_VALUE and not equals
        if is_flag or is_value_of_flag:
            arguments.flags.append(word)
        elif equals:
            arguments.overrides.append(to_override(key.removeprefix("--"), value, sweep))
        elif word.startswith("~"):
            arguments.overrides.append(word)
        elif word in COMMANDS and not previous.startswith("--"):
            implied = _IMPLIED_BY_COMMAND.get(word, [])
            arguments.overrides = [f"command={word}", *implied, *arguments.overrides]
        else:
            raise _stray_word(previous, word)
    if arguments.is_acceptance:
        _prepare_acceptance(arguments.overrides, sweep)
    if arguments.run:
        refuse_other_flags(arguments, "A command that names a run's folder starts one job from its config.yaml")
    return arguments


def split_flags(argv: Sequence[str]) -> list[str]:
    """Return the words, with each `--flag=value` as two."""
    words = []
    for word in argv:
        words += word.split("=", 1) if word.startswith("-") else [word]
    return words


def config_flags(argv: Sequence[str]) -> list[tuple[str, str]]:
    """Return those of Hydra's flags that say where the config files are, each with its value."""
    return [(flag, value) for flag, value in itertools.pairwise(split_flags(argv)) if flag in _CONFIG_FLAGS]


def from_variables(environ: Mapping[str, str], overrides: Sequence[str]) -> dict[str, str]:
    """Return the override that each of VARIABLES stands for, by the variable's name, if it is set and has effect."""
    decided = {key_of(override) for override in overrides}
    if "RANK" in environ and "WORLD_SIZE" in environ:
        decided.add(VARIABLES["MASTER_PORT"])  # It is the platform's.
    if any(key_of(override) == "logger" and "tensorboard" not in override for override in overrides):
        decided.add(VARIABLES["TENSORBOARD_LOG_PATH"])
    return {
        name: f"{key}={quoted(environ[name])}"
        for name, key in VARIABLES.items()
        if environ.get(name) and key not in decided
    }


def refuse_other_flags(arguments: Arguments, reason: str) -> None:
    """Refuse all of Hydra's flags but --config-dir, where Hydra does not read the command line itself."""
    flags = [flag.partition("=")[0] for flag in arguments.flags if flag.startswith("-")]
    if arguments.is_acceptance:
        flags.append(_ACCEPTANCE)
    for flag in flags:
        if flag not in ("--config-dir", "-cd"):
            raise ConfigError(f"{reason}, and does not take {flag}.")


def _take_run(argv: list[str], arguments: Arguments) -> list[str]:
    """Note the run's folder and the step in `arguments`, and return the other words as any command would have them."""
    verbs = [
        index
        for index, (previous, word) in enumerate(itertools.pairwise(["", *argv]))
        if word in _TAKE_A_RUN and (not previous.startswith("--") or "=" in previous)
    ]
    if not verbs:
        return argv
    verb = argv[verbs[0]]
    before = argv[: verbs[0]]
    after = argv[verbs[0] + 1 :]
    arguments.run = _find_run(after)
    if not arguments.run:
        if verb not in _NEED_A_RUN and not any(word.startswith("step=") for word in argv):
            return argv
        raise ConfigError(f"`{verb}` needs a run's folder, as in `{verb} outputs/mine`.")
    after.remove(arguments.run)

    words = [] if verb == _RESUME else [verb]
    for word in before + after:
        key, _, value = word.removeprefix("--").partition("=")
        if word in COMMANDS or key == "command":
            raise ConfigError(f"`{verb}` and `{word}` are two commands. Give one of them.")
        if key == "step":
            if not value.isdecimal():
                raise ConfigError(f"step={value} is not valid: it must be the number of a step.")
            arguments.step = int(value)
        elif verb == "export" and key in EXPORT_KEYS:
            words.append(f"export.{key}={value}")
        else:
            words.append(word)
    return words


def _find_run(words: list[str]) -> str | None:
    """Return the word that names a run: the first, unless that is a setting, or else any that is a folder."""
    for previous, word in itertools.pairwise(["", *words]):
        if word.startswith("-") or previous in _FLAGS_WITH_VALUE:
            continue
        is_setting = "=" in word or (word.startswith("~") and "/" not in word)
        is_folder = os.path.isdir(word)  # noqa: PTH112  # Path would raise for a word that is too long.
        if is_folder or (not previous and not is_setting):
            return word
    return None


def _prepare_acceptance(overrides: list[str], sweep: bool) -> None:
    commands = {override for override in overrides if key_of(override) == "command"}
    if commands != {"command=doctor"} or sweep:
        raise ConfigError(f"{_ACCEPTANCE} goes only with `doctor`, and without -m: write `doctor {_ACCEPTANCE}`.")
    if "launcher" not in map(key_of, overrides):
        overrides.append("launcher=local")  # It tests this machine, whichever launcher the site's file names.


def _stray_word(previous: str, word: str) -> ConfigError:
    """Return the error for a word that is no setting. It may be the rest of the previous one's value."""
    key, equals, value = previous.lstrip("-").partition("=")
    if not equals:
        key = key if previous.startswith("--") else "KEY"
        word = shown(key, word)
        return ConfigError(f"Cannot read `{word}`. Write settings as {key}={word}; --help has examples.")
    label = f"`{word}`"
    whole_value = f"{value} {word}"
    if shown(key, whole_value) == HIDDEN:
        label = f"the word after {key}"
        whole_value = "A B"
    return ConfigError(f'Cannot read {label}. Write it as KEY=VALUE, or quote a space: "{key}={whole_value}".')
