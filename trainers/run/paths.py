"""Refuses a path that is missing, without the seconds that a worker takes to import its libraries.

It refuses only what the workers are sure to refuse, and in their words. A name that may be a hub id is left to them.
"""

import contextlib
import re

from trainers.config.blend import weighted_names, weighted_prefixes
from trainers.config.errors import ConfigError
from trainers.config.eval_sets import held_out_data
from trainers.config.files import expanded, files_of, has_data_suffix
from trainers.config.inputs import paths_and_code
from trainers.config.keys import Names, has_own_class
from trainers.config.schema import KEYS, Config, DataConfig, find_key
from trainers.config.secrets.redaction import is_marked
from trainers.config.targets import file_of
from trainers.run import changes, run_files, stage_record

_EPISODES = ("rollout._target_", "rollout.tools", "rollout.environment", "rollout.agent")
# The keys and blocks whose paths each command opens. `doctor` opens none.
_OPENED_BY = {
    "train": ("algo", "callbacks", "data", "engine", "eval", "model", "optim", "reward", "rollout"),
    "preview": ("algo", "data", "eval", "model", "reward", *_EPISODES),
    "prepare": ("algo", "data", "eval", "model", "reward", *_EPISODES),
    "evaluate": ("algo", "data", "engine", "eval", "model", "reward", *_EPISODES),
    "tokenize": ("data.train", "data.eval", "model"),
    "export": ("model.path", "model.tokenizer", "model.lora.init"),
}
_SURELY_LOCAL = re.compile(r"[./~].*|.*[*?].*|.*/.*/.*|.*/")  # No hub id has any of these forms.


def check_paths(config: Config) -> None:
    """Raise ConfigError for the first path that the command will open and this machine lacks."""
    if has_own_class(config.algo):  # It may read any key in its own way, or not at all.
        file_of("algo._target_", config.algo._target_)
        return
    # The workers explain a path that cannot even be looked up.
    with contextlib.suppress(OSError, RuntimeError):
        for key, value, names in paths_and_code(config):
            if not _is_opened(config, key) or is_marked(value):
                continue
            if names is Names.CODE:
                file_of(key, value)
            else:
                _check_path(key, value)
        _check_sources(config.data, "train", config)
        for data in held_out_data(config).values():
            _check_sources(data, "eval", config)
        _check_checkpoints(config)


def _is_opened(config: Config, key: str) -> bool:
    """Return whether the command reads the key. A recipe or a stored run may well have keys that it does not."""
    if not changes.is_among(key, _OPENED_BY.get(config.command, ())):
        return False
    if config.command == "evaluate" and config.eval.reward and key.startswith("reward."):
        return False
    declared = KEYS["reward.parts"] if key.startswith("reward.parts.") else find_key(key)
    assert declared
    if declared.is_map and not _is_loaded_entry(declared.name, key):
        return False
    has_reader = all(map(config.algo.needs.includes, declared.needs or ()))
    return has_reader and all(condition.is_met(config) for condition in declared.requires)


def _is_loaded_entry(map_name: str, key: str) -> bool:
    """Return whether we open what an entry of an open map names. The other entries are the user's to interpret."""
    if map_name in ("model.module", "data.dataset", "data.eval_dataset", "data.collator"):
        return key == f"{map_name}._target_"
    return map_name in ("reward.parts", "eval.reward", "eval.sets")


def _check_path(key: str, name: str) -> None:
    label = f"{key}={name}"
    if key == "data.repo":  # Only `datasets` can tell what it takes.
        return
    if key == "data.chat_template":
        if is_template_file(name) and _is_missing(name):
            raise unreadable_template(name, "No such file or directory")
    elif key == "model.weights":
        if _is_missing(name):
            raise ConfigError(f"{label} has no tensors. Give a .safetensors file, or a folder or glob of them.")
    elif key == "model.lora.init" and name.endswith(".safetensors"):
        if _is_missing(name):
            raise ConfigError(f"Cannot read {label}: there is no such file. Give a PEFT folder or a safetensors file.")
    elif _SURELY_LOCAL.fullmatch(name) and _is_missing(name):
        raise ConfigError(f"{label} is not a folder. Give a model's folder, or a hub id.")


def _check_sources(data: DataConfig, split: str, config: Config) -> None:
    key = data.key_of(split)
    if not _is_opened(config, key):
        return
    if data.source == "megatron":
        for _, prefix in weighted_prefixes(data, split):
            for name in (f"{prefix}.idx", f"{prefix}.bin"):
                if _is_missing(name):
                    raise unreadable_corpus(name, "No such file or directory")
    elif data.source == "file":
        for _, name in weighted_names(data, split):
            repo, _, _ = name.partition(":")
            is_local = has_data_suffix(name) or "/" not in repo or _SURELY_LOCAL.fullmatch(repo)
            if is_local and _is_missing(name):
                raise missing_source(f"{key}={name}")


def _check_checkpoints(config: Config) -> None:
    if config.command == "train" and config.train.stage_from and not run_files.saved_steps(config.folder):
        stage_record.locate(config)  # It raises if there is none.
    if config.command == "evaluate" and config.eval.checkpoint:
        path = expanded(config.eval.checkpoint)
        if not path.exists():
            raise ConfigError(f"eval.checkpoint={path} is no checkpoint. Give a run's checkpoints/step-N.")


def _is_missing(name: str) -> bool:
    """Return whether there is neither such a path nor a match of such a glob. A folder is not listed."""
    return not expanded(name).exists() and not files_of(name)


def is_template_file(setting: str) -> bool:
    """Return whether a value of data.chat_template is a path, as opposed to Jinja text or one of our names."""
    is_jinja = "{{" in setting or "{%" in setting
    return not (is_jinja or setting == "chatml_tools" or setting.lower() in ("none", "false"))


def unreadable_template(name: str, cause: str | None) -> ConfigError:
    return ConfigError(f"Cannot read data.chat_template={name}: {cause}. Give a Jinja file, Jinja text or `none`.")


def unreadable_corpus(name: str, cause: str | None) -> ConfigError:
    return ConfigError(f"Cannot read {name}: {cause}. Give the prefix of a .bin and an .idx.")


def missing_source(label: str) -> ConfigError:
    return ConfigError(f"Cannot read {label}: there is no such file. Give a file, a folder, a glob or a hub id.")
