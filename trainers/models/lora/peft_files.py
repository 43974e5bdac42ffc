"""An adapter in PEFT's format: read from a folder or a bare file, and written."""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import LoraConfig
from trainers.models.hf.files import ModelFiles
from trainers.models.lora import embeddings
from trainers.models.lora.adapter import Adapter, Base, alpha_for
from trainers.models.lora.layers import NAME
from trainers.run.adapter_base import CONFIG_FILE, WEIGHTS_FILE, recorded_config

PREFIX = "base_model.model."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_LORA_KEY = re.compile(r"(.+)\.(lora_[AB])(?:\.[^.]+)?\.weight")
_SCALE_OPTIONS = ("lora_alpha", "alpha_pattern", "use_rslora")
# Any other option that is set may change what the adapter computes, and is refused.
_KNOWN_OPTIONS = {
    *_SCALE_OPTIONS,
    *("peft_type", "init_lora_weights", "base_model_name_or_path", "revision", "lora_dropout"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    # The tensors show these.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "bias"),
    # These act only through init_lora_weights, or through an option that is refused.
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "qalora_group_size"),
    # These change nothing in a transformers model.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("megatron_core", "megatron_config"),
}
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # The others rewrite the base.


def read_adapter(settings: LoraConfig, open_files: Callable[[str, str], ModelFiles], is_resumed: bool) -> Adapter:
    """Its layers and ranks come from the tensors, which every form has."""
    label = f"model.lora.init={settings.init}"
    path, files = Path(str(settings.init)).expanduser(), None
    if path.suffix != ".safetensors":
        files = open_files("model.lora.init", str(settings.init))
        path = files.fetch([WEIGHTS_FILE]) / WEIGHTS_FILE
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key.removeprefix(PREFIX): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        options = recorded_config(path)
        base = Base(
            name=options.get("base_model_name_or_path"),
            revision=options.get("revision"),
            is_pinned=json.loads(metadata.get("base_is_pinned", "false")),
            fingerprint=metadata.get("base_fingerprint"),
            overrides=json.loads(metadata.get("base_overrides", "{}")),
            vocabulary=int(metadata.get("base_vocabulary", 0)),
        )
    except (OSError, SafetensorError, ValueError) as error:
        raise ConfigError(f"Cannot read {label} ({brief(error)}). Give a PEFT folder or a safetensors file.") from None

    _check_options(options, label)
    rows = _take_rows(tensors, options, label)
    whole = _take_tables(tensors, options)
    weights = _lora_weights(tensors, label)
    ranks = {layer: len(tensor) for (layer, side), tensor in weights.items() if side == "lora_A"}
    if not ranks or len(weights) != 2 * len(ranks) or any((layer, "lora_B") not in weights for layer in ranks):
        raise ConfigError(f"{label} is incomplete: each layer needs a lora_A and a lora_B.")
    rank = Counter(ranks.values()).most_common(1)[0][0]
    if settings.rank not in (0, rank):
        raise ConfigError(f"model.lora.rank={settings.rank}, but {label} has rank {rank}. Leave the rank out.")
    if "lora_alpha" not in options and settings.alpha is None and not is_resumed:
        raise ConfigError(f"{label} does not record its alpha. Set model.lora.alpha to what it was trained with.")
    pattern = {layer: other for layer, other in ranks.items() if other != rank}
    return Adapter(
        layers=list(ranks),
        settings={"r": rank, "rank_pattern": pattern, **_scale(settings, options, rank, label)},
        weights=weights,
        tables=whole,
        rows=rows,
        label=label,
        files=files,
        base=base,
        dropout=options.get("lora_dropout") or 0.0,
    )


def write_adapter(hf_model: Any, weights: Mapping[str, Tensor], folder: Path, base: Base) -> None:
    """`weights` are the trained ones of `hf_model`, by their names in it."""
    config = copy.copy(hf_model.peft_config[NAME])
    config.base_model_name_or_path, config.revision, config.inference_mode = base.name, base.revision, True
    tensors = {}
    for name, tensor in weights.items():
        name = name.replace(f".{NAME}.weight", ".weight").replace(f".{embeddings.ROWS}", ROWS_SUFFIX)
        tensors[name] = tensor

    embedding, head = embeddings.names_of(hf_model)
    is_tied = embeddings.is_tied(hf_model)
    if embedding + ROWS_SUFFIX in tensors:
        token_ids = hf_model.get_input_embeddings().token_ids
        config.trainable_token_indices = token_ids if is_tied else {embedding: token_ids, head: token_ids}
    elif f"{embedding}.weight" in tensors:
        config.modules_to_save, config.ensure_weight_tying = [embedding, head], is_tied
        if is_tied:  # PEFT looks for it under both names.
            tensors[f"{head}.weight"] = tensors[f"{embedding}.weight"].clone()

    config.save_pretrained(folder)
    # The file describes itself, for those who pass it on without its folder.
    metadata = {
        "format": "pt",
        CONFIG_FILE: json.dumps(json.loads((folder / CONFIG_FILE).read_text())),
        "base_is_pinned": json.dumps(base.is_pinned),
        "base_fingerprint": base.fingerprint or "",
        "base_overrides": json.dumps(base.overrides),
        "base_vocabulary": str(base.vocabulary),
    }
    save_file({PREFIX + name: tensor for name, tensor in tensors.items()}, folder / WEIGHTS_FILE, metadata)


def _check_options(options: Mapping[str, Any], label: str) -> None:
    if options.get("target_parameters"):
        raise ConfigError(
            f"{label} adapts parameters that are in no linear layer, such as a mixture's experts and router "
            f"(target_parameters={sorted(options['target_parameters'])}). Merge it with PEFT."
        )
    unknown = [key for key, value in options.items() if value and key not in _KNOWN_OPTIONS]
    if options.get("init_lora_weights") not in _PLAIN_INITS:
        unknown.insert(0, "init_lora_weights")
    if options.get("peft_type", "LORA") != "LORA":
        unknown.insert(0, "peft_type")
    if unknown:
        raise ConfigError(
            f"{label} has {unknown[0]}={json.dumps(options[unknown[0]])}, and only plain LoRA on an unchanged base "
            "can be trained here. Merge it with PEFT, and give the result as model.path."
        )


def _take_rows(tensors: dict[str, Tensor], options: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Take the rows of single tokens out of `tensors`. Returns them with their tokens, by their table's name."""
    indices = options.get("trainable_token_indices") or []
    found = {}
    for key in [key for key in tensors if key.endswith(ROWS_SUFFIX)]:
        module, rows = key.removesuffix(ROWS_SUFFIX), tensors.pop(key)
        token_ids = indices
        if isinstance(indices, dict):
            token_ids = next((ids for target, ids in indices.items() if _is_named(module, target)), [])
        if not token_ids or len(token_ids) != len(rows):
            raise ConfigError(f"{label} does not record which tokens the rows of {module} are for. Give its folder.")
        found[f"{module}.weight"] = (token_ids, rows)
    return found


def _take_tables(tensors: dict[str, Tensor], options: Mapping[str, Any]) -> dict[str, Tensor]:
    """Take the parameters of modules that were trained whole out of `tensors`."""
    targets = list(options.get("modules_to_save") or [])
    if targets and options.get("ensure_weight_tying"):
        targets.append("lm_head")  # PEFT takes a tied head off that list, and still saves it.
    found = {}
    for key in list(tensors):
        if any(_is_named(key.rpartition(".")[0], target) for target in targets):
            found[key] = tensors.pop(key)
    return found


def _is_named(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


def _lora_weights(tensors: Mapping[str, Tensor], label: str) -> dict[tuple[str, str], Tensor]:
    weights = {}
    for key, tensor in tensors.items():
        match = _LORA_KEY.fullmatch(key)
        if not match or tensor.ndim != 2:
            raise ConfigError(f"{label} has `{key}`, which is no LoRA weight of a linear layer. Merge it with PEFT.")
        if (match[1], match[2]) in weights:
            raise ConfigError(f"{label} holds more than one adapter, as at `{key}`. Save the one you want by itself.")
        weights[match[1], match[2]] = tensor
    return weights


def _scale(settings: LoraConfig, options: Mapping[str, Any], rank: int, label: str) -> dict[str, Any]:
    if "lora_alpha" not in options:
        return {"lora_alpha": alpha_for(settings, rank)}
    if settings.alpha not in (None, options["lora_alpha"]):
        raise ConfigError(
            f"model.lora.alpha={settings.alpha:g}, but {label} has {options['lora_alpha']:g}. Leave it out."
        )
    return {key: options[key] for key in _SCALE_OPTIONS if options.get(key)}
