"""Relative paths, when a run is taken up from another working folder than it was started in.

The job runs in the run's own working folder, since users' code may open relative paths too. What is typed now is meant
from here, so it becomes absolute.
"""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from trainers.config.keys import Names
from trainers.config.loading.override_text import quoted
from trainers.config.schema import find_key
from trainers.config.stored import flatten
from trainers.run.saved_run import SavedRun

# These name files that no result depends on, so they declare no `names`.
_OTHER_INPUTS = (
    *("engine.deepspeed_json", "eval.checkpoint", "hw.setup_scripts", "train.stage_from"),
    *("launcher.hostfile", "launcher.identity", "launcher.ssh_config"),
)
_OUTPUTS = ("export.to", "logger.tensorboard.dir", "output_dir")
_SOURCES_ON_DISK = ("file", "megatron")


def choose(run: SavedRun) -> Path:
    """Return the folder in which the most of the run's relative paths lead somewhere.

    Of equals, the first is taken: where the working folder is if it has moved with the run, where it was, and here.
    """
    texts = list(_relative_inputs(run.values))

    def found(folder: Path) -> int:
        return sum(_leads_somewhere(folder, text) for text in texts)

    moved = _moved_with(run)
    candidates = [moved if moved and found(moved) else None, run.workdir, Path.cwd()]
    return max((folder for folder in candidates if folder and folder.is_dir()), key=found)


def with_absolute_paths(override: str, data_source: str) -> str:
    """Return the override with each path that is relative to this process's working folder made absolute."""
    parsed = OverridesParser.create().parse_override(override)
    if parsed.is_delete() or parsed.is_sweep_override():
        return override

    def absolute(key: str, node: Any) -> Any:
        if isinstance(node, list):
            return [absolute(key, item) for item in node]
        if isinstance(node, dict):
            return {name: absolute(f"{key}.{name}", item) for name, item in node.items()}
        if not _is_relative(node):
            return node
        is_output = key in _OUTPUTS or (key == "launcher.python" and "/" in node)
        is_input = _may_name_input(key, data_source) and _leads_somewhere(Path.cwd(), node)
        return str(Path.cwd() / node) if is_output or is_input else node

    value = absolute(parsed.key_or_group, parsed.value())
    if value == parsed.value():
        return override
    return f"{override.partition('=')[0]}={_spelled(value)}"


def _moved_with(run: SavedRun) -> Path | None:
    """Return the folder that is to the run's folder as the working folder was, if the run lay within that."""
    was = Path(run.values["output_dir"])
    if not (run.workdir and was.is_relative_to(run.workdir)):
        return None
    depth = len(was.relative_to(run.workdir).parts)
    ancestors = [run.folder, *run.folder.parents]
    return ancestors[depth] if depth < len(ancestors) else None


def _relative_inputs(values: dict[str, Any]) -> Iterator[str]:
    for key, value in flatten(values):
        if _may_name_input(key, values["data"]["source"]):
            yield from filter(_is_relative, value if isinstance(value, list) else [value])


def _may_name_input(key: str, data_source: str) -> bool:
    declared = find_key(key.removeprefix("eval.") if key.startswith("eval.reward.") else key)
    if declared is None:
        return False
    if declared.names is Names.SOURCES and key.startswith("data."):
        return data_source in _SOURCES_ON_DISK  # Otherwise it names a split.
    return bool(declared.names) or key.endswith("._target_") or key in _OTHER_INPUTS


def _is_relative(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not value.startswith(("/", "~", "${"))


def _leads_somewhere(folder: Path, text: str) -> bool:
    """Return whether the text is a path, FILE.py:NAME, a glob or the prefix of a corpus, as seen from the folder."""
    name = text.rpartition(":")[0] if ".py:" in text else text
    try:
        if (folder / name).exists() or (folder / f"{name}.idx").exists():
            return True
        return "\n" not in name and any(glob.iglob(name, root_dir=folder, recursive=True))  # noqa: PTH207
    except OSError:  # It is too long for a name, as a chat template may be.
        return False


def _spelled(value: Any) -> str:
    """Return the value in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        entries = [f"{name}:{_spelled(item)}" for name, item in value.items()]
        return f"{{{','.join(entries)}}}"
    if isinstance(value, str):
        return quoted(value)
    return "null" if value is None else str(value)
