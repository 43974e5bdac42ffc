"""The command line as people type it, rewritten into Hydra's grammar."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from trainers.config.errors import ConfigError
from trainers.config.groups import groups
from trainers.config.keys import Syntax
from trainers.config.loading.other_trainers import refuse_their_keys
from trainers.config.schema import COMMANDS, KEYS, find_key
from trainers.config.secrets.detection import HIDDEN
from trainers.config.secrets.redaction import is_marked, is_secret, unknown_secret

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
_TEXT = (Syntax.TEXT, Syntax.TEXT_WITH_COMMAS, Syntax.VARIABLE, Syntax.TEXT_OR_LIST)
_QUOTED_TEXTS = re.compile(r"""(,?('(\\.|[^'])*'|"(\\.|[^"])*"))+""", re.DOTALL)
_LIST_FOR_HYDRA = re.compile(r"^\[.*['\"\[]|\$\{", re.DOTALL)  # It has quotes, a list or a reference within it.
# A reference to a key or a resolver. ${HOME} or ${price} is a shell's spelling, and stays text.
_REFERENCE = re.compile(r"\$\{([a-z_]+(\.\w+)+[:}]|(seed|output_dir|algo|data|model|hw)\}|(now|hydra):)")
_SWEEP = re.compile(r"(choice|glob|range)\(.*\)")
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
            arguments.overrides.append(_override(key.removeprefix("--"), value, sweep))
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


def key_of(override: str) -> str:
    """Return the key or group that an override sets, adds or deletes."""
    return override.partition("=")[0].lstrip("+~")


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
        word = _shown(key, word)
        return ConfigError(f"Cannot read `{word}`. Write settings as {key}={word}; --help has examples.")
    label = f"`{word}`"
    whole_value = f"{value} {word}"
    if _shown(key, whole_value) == HIDDEN:
        label = f"the word after {key}"
        whole_value = "A B"
    return ConfigError(f'Cannot read {label}. Write it as KEY=VALUE, or quote a space: "{key}={whole_value}".')


def _shown(key: str, value: str) -> str:
    """Return the value as a message may quote it."""
    return HIDDEN if is_secret(key_of(key).split("."), value) else value


def _override(key: str, value: str, sweep: bool) -> str:
    """Return `key=value` as Hydra must be given it."""
    if is_marked(value):
        raise unknown_secret(key_of(key))
    syntax = _syntax_of(key_of(key))
    if syntax is Syntax.TEXT_LIST and not _LIST_FOR_HYDRA.search(value):
        return f"{key}={_text_list(value)}"
    if syntax in _TEXT and not _is_for_hydra(value, syntax) and not (sweep and _SWEEP.fullmatch(value)):
        return f"{_hydra_key(key)}={_text(value, syntax, sweep)}"
    return f"{_hydra_key(key)}={_hydra_value(key, value, syntax, sweep)}"


def _syntax_of(name: str) -> Syntax:
    declared = find_key(name)
    if not declared or (declared.is_map and name == declared.name):  # A map's syntax is that of its entries.
        return Syntax.HYDRA
    return declared.syntax


def _hydra_key(key: str) -> str:
    """Return the key with the plus signs that Hydra wants before it, whichever the user has written."""
    for name, declared in KEYS.items():
        if declared.is_map and f"{key}.".startswith(f"{name}."):
            return f"++{key}"
    if key.lstrip("+") in groups():
        return key.lstrip("+")  # Other Hydra programs want `+experiment=`. Every group here is in the defaults.
    return key


def _text(value: str, syntax: Syntax, sweep: bool) -> str:
    """Return the text in quotes, since Hydra would read `007` as 7 before the schema turned it back into text."""
    keeps_commas = syntax in (Syntax.TEXT_WITH_COMMAS, Syntax.VARIABLE)
    items = value.split(",") if sweep and not keeps_commas else [value]
    return ",".join(item if _is_for_hydra(item, syntax) else quoted(item) for item in items)


def _text_list(value: str) -> str:
    """Return a list of quoted texts, from one that has no quotes and perhaps no brackets."""
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    items = [item.strip() for item in value.split(",")]
    return f"[{','.join(quoted(item) for item in items if item)}]"


def _hydra_value(key: str, value: str, syntax: Syntax, sweep: bool) -> str:
    """Return a value that is meant in Hydra's grammar. One that the grammar cannot read is taken for text."""
    shown = f"{key}={_shown(key, value)}"
    if syntax is Syntax.LAYER_NAMES and not value.startswith("[") and not sweep:
        value = "null" if value in ("all-linear", "null") else f"[{value}]"
    elif syntax is Syntax.SHARES and value[:1].isdigit():
        value = f"[{value}]"
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        if value.startswith("[") or (sweep and "," in value):
            raise ConfigError(f"Cannot read {shown}. Put each of its items in quotes: \"'a b'\".") from None
        return quoted(value)
    if parsed.is_sweep_override() and not sweep:
        if syntax not in _TEXT:
            raise ConfigError(f"{shown} has several values. Add -m to run each, or write a list as [a,b].")
        return quoted(value)
    if parsed.is_choice_sweep() and value.startswith("choice("):
        return _with_quotes_kept(value, parsed)
    name = _hydra_key(key)
    takes_one_value = name.isidentifier() and name != "logger" and syntax is not Syntax.TEXT_LIST
    if takes_one_value and isinstance(parsed.value(), list) and not sweep:
        raise ConfigError(f"{name}={value}: a run takes one {name}. To run each, write -m {name}={value[1:-1]}.")
    return value


def _with_quotes_kept(value: str, parsed: Override) -> str:
    """Return a `choice()` as a list with commas if need be, since it drops the quotes that text such as a URL needs."""
    items = list(parsed.sweep_iterator())
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) < len(items) or all(re.fullmatch(r"[\w/:+.$%*@?|{} -]*", text, re.ASCII) for text in texts):
        return value
    return ",".join(QuotedString(text, Quote.single).with_quotes() for text in texts)


def _is_for_hydra(value: str, syntax: Syntax) -> bool:
    """Return whether the value of a text key is quoted, null, a list of data, or a reference to a key."""
    if _QUOTED_TEXTS.fullmatch(value) or _REFERENCE.search(value):
        return True
    if value == "null":
        return syntax is not Syntax.VARIABLE
    return syntax is Syntax.TEXT_OR_LIST and value.startswith("[")


def quoted(text: str) -> str:
    """Return the text as a value that Hydra and OmegaConf take literally, whatever `${` it has."""
    return QuotedString(literal(text), Quote.single).with_quotes()


def literal(text: str) -> str:
    """Return the text with each `${` escaped, so that OmegaConf finds no reference in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
