"""Which base model an adapter names, found without torch, so that a launcher can make it the run's model."""

import contextlib
import json
from pathlib import Path
from typing import Any

from trainers.config.repo_ids import is_hub_id
from trainers.config.schema import Config
from trainers.run import run_files

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


def recorded_config(weights: Path) -> dict[str, Any]:
    """Return PEFT's config from beside an adapter's weights, or else from within them. It is empty if there is none."""
    beside = weights.with_name(CONFIG_FILE)
    if weights.name == WEIGHTS_FILE and beside.exists():
        options = json.loads(beside.read_bytes())
    else:
        from safetensors import safe_open

        metadata = safe_open(weights, "np").metadata() or {}
        options = json.loads(metadata.get(CONFIG_FILE, "{}"))
    if not isinstance(options, dict):
        raise ValueError(f"{CONFIG_FILE} is not a JSON object")
    return options


def follow_adapter(config: Config) -> None:
    """Replace the default model.path with the base of model.lora.init. A run that is resumed keeps the one it had.

    Where that base cannot be found from here, the default stays, and the workers refuse it if it is another model.
    """
    with contextlib.suppress(Exception):  # The workers say what is wrong with the adapter.
        base = _resumed_path(config) or _named_base(str(config.model.lora.init))
        if base and (Path(base).expanduser().is_dir() or is_hub_id(base)):
            config.model.path = base


def _resumed_path(config: Config) -> str | None:
    """Return the model.path of the run that the folder holds, if it holds one."""
    if not config.output_dir:
        return None
    folder = config.folder.expanduser()
    for step in reversed(run_files.saved_steps(folder)):
        with contextlib.suppress(OSError, ValueError, LookupError):
            state = run_files.checkpoint_dir(folder, step) / "state.json"
            return json.loads(state.read_bytes())["run"]["model.path"]
    return None


def _named_base(init: str) -> str | None:
    """Return the base that the adapter's own config names."""
    path = Path(init).expanduser()
    if not (path.exists() or is_hub_id(init)):
        return None
    if path.suffix != ".safetensors":
        folder = path if path.is_dir() else _from_hub(init).parent
        path = folder / WEIGHTS_FILE
    return recorded_config(path).get("base_model_name_or_path")


def _from_hub(name: str) -> Path:
    """Return the file of a hub adapter's config. A cached copy will do, since a node may have no internet."""
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(name, CONFIG_FILE)
    return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, CONFIG_FILE))
