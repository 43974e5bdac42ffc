"""A command line's overrides, applied to a run's stored config in place of the files in conf/."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from trainers.config.errors import ConfigError
from trainers.config.groups import groups
from trainers.config.loading import compose
from trainers.config.loading.grammar import key_of, literal
from trainers.config.schema import KEYS
from trainers.config.secrets.redaction import agree, is_marked
from trainers.config.stored import flatten

Values = dict[str, Any]  # A config as nested maps, whose texts OmegaConf has yet to resolve.
ComposeFiles = Callable[[list[str]], DictConfig]  # It composes conf/ and the site's file, with these options.

# A new option of one of these groups starts these blocks afresh.
_BLOCKS_OF_GROUP = {
    "data": ["data"],
    "engine": ["engine"],
    "hw": ["hw"],
    "launcher": ["launcher", "slurm"],
    "logger": ["logger"],
    "reward": ["reward"],
}
# These tell a group's options apart. Choosing the run's own, as in `data=file data.train=moved`, keeps its block.
_KEYS_OF_OPTION = {"data": ["source", "repo"], "reward": ["name", "is_fallback"]}
_SAMPLER = "rollout"  # Its block also says what is sampled, so a new option changes only the keys that options set.
# Where conf/ derives a key of these from others, it goes on following them.
_DERIVED = ("algo.", "train.", "model.gradient_checkpointing")


def compose_onto(stored: Values, overrides: Sequence[str], typed_before: Collection[str], files: ComposeFiles) -> Any:
    """Return the stored config with the overrides, in the form that Hydra composes.

    `typed_before` are the keys that the run's earlier starts have typed.
    """
    chosen = {key_of(override): override for override in overrides if _is_group(key_of(override))}
    _refuse_other_groups(chosen)
    own_options = {group: _own_option(stored, group) for group in ("algo", _SAMPLER)}
    fresh = _composed(files, own_options | chosen)

    values = _as_literals(stored)
    _keep_derived(values, fresh, typed_before)
    _fill_secrets(values, fresh)
    if "launcher.python" not in typed_before:  # It was only the interpreter of that day.
        values["launcher"]["python"] = fresh["launcher"]["python"]
    if _SAMPLER in chosen:
        _apply_difference(values, _composed(files, own_options | chosen | {_SAMPLER: own_options[_SAMPLER]}), fresh)
    for group in chosen:
        if not _is_chosen_again(group, stored, fresh):
            values |= {block: fresh[block] for block in _BLOCKS_OF_GROUP.get(group, [])}

    config = _structured(values)
    for override in OverridesParser.create().parse_overrides([one for one in overrides if key_of(one) not in chosen]):
        key = override.key_or_group
        if not override.is_delete() and override.value() == {} and key in KEYS and KEYS[key].is_map:
            OmegaConf.update(config, key, {}, merge=False)  # Hydra would merge it, and so change nothing.
        else:
            ConfigLoaderImpl._apply_overrides_to_config([override], config)
    return config


def still_typed(typed_before: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """Return the keys of earlier starts, without those in the blocks that these overrides start afresh."""
    afresh = [block for override in overrides for block in _BLOCKS_OF_GROUP.get(key_of(override), [])]
    return [key for key in typed_before if key.partition(".")[0] not in afresh]


def _is_group(key: str) -> bool:
    return key in groups() or "/" in key


def _refuse_other_groups(chosen: dict[str, str]) -> None:
    allowed = [*_BLOCKS_OF_GROUP, _SAMPLER]
    for group, override in chosen.items():
        if group not in allowed:
            raise ConfigError(
                f"{override} cannot be applied to a run's stored config. Type single keys, or an option of "
                f"{', '.join(allowed)}."
            )


def _is_chosen_again(group: str, stored: Values, fresh: Values) -> bool:
    keys = _KEYS_OF_OPTION.get(group)
    return bool(keys and all(stored[group][key] == fresh[group][key] for key in keys))


def _own_option(stored: Values, group: str) -> str:
    """Return the override that chooses the run's option, or nothing if that is not a built-in one."""
    name = stored[group]["name"]
    return f"{group}={name}" if name in groups()[group] else ""


def _composed(files: ComposeFiles, options: dict[str, str]) -> Values:
    values = cast(Values, OmegaConf.to_container(files([option for option in options.values() if option])))
    values.pop("hydra", None)
    return values


def _structured(values: Values) -> DictConfig:
    config = cast(DictConfig, OmegaConf.merge(compose.schema(), values))
    OmegaConf.set_struct(config, True)
    return config


def _as_literals(node: Any) -> Any:
    """Return a copy in which no text can be taken for a reference, since the stored ones are resolved already."""
    if isinstance(node, dict):
        return {key: _as_literals(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_as_literals(item) for item in node]
    return literal(node) if isinstance(node, str) else node


def _keep_derived(values: Values, fresh: Values, typed_before: Collection[str]) -> None:
    """Put a formula of conf/ back where it gives the stored value, as train.micro_tokens follows hw.micro_tokens."""
    formulas = {}
    for key, formula in flatten(fresh):
        if key.startswith(_DERIVED) and "${" in str(formula) and key not in typed_before:
            formulas[key] = formula
    trial = _structured(values)
    for key, formula in formulas.items():
        was = OmegaConf.select(trial, key)
        OmegaConf.update(trial, key, formula)
        if OmegaConf.select(trial, key) == was:
            _set(values, key, formula)
        OmegaConf.update(trial, key, was)


def _fill_secrets(values: Values, fresh: Values) -> None:
    """Take a hidden value from the site's file, if that has one which fits."""
    known = dict(flatten(fresh))
    for key, value in list(flatten(values)):
        if is_marked(value) and known.get(key) and agree(value, known[key]):
            _set(values, key, known[key])


def _apply_difference(values: Values, before: Values, after: Values) -> None:
    old = dict(flatten(before))
    new = dict(flatten(after))
    for key in old.keys() - new.keys():
        parent, name = _place(values, key)
        parent.pop(name, None)
    for key, value in new.items():
        is_the_option = key in (f"{_SAMPLER}.name", f"{_SAMPLER}._target_")
        if is_the_option or key not in old or old[key] != value:
            _set(values, key, value)


def _set(values: Values, key: str, value: Any) -> None:
    parent, name = _place(values, key)
    parent[name] = value


def _place(values: Values, key: str) -> tuple[Values, str]:
    """Return the map that holds a dotted key, and the key's name in it."""
    *blocks, name = key.split(".")
    for block in blocks:
        values = values.setdefault(block, {})
    return values, name
