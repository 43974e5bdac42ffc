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
from trainers.models.lora.adapter import Adapter, BaseRecord, TokenRows, alpha_for, matches_target
from trainers.models.lora.layers import ADAPTER_NAME
from trainers.run.adapter_base import CONFIG_FILE, WEIGHTS_FILE, recorded_config

PREFIX = "base_model.model."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_LORA_KEY = re.compile(r"(.+)\.(lora_[AB])(?:\.[^.]+)?\.weight")
_SCALE_OPTIONS = ("lora_alpha", "alpha_pattern", "use_rslora")
# Any other option that is set may change what the adapter computes, and is refused.
_KNOWN_OPTIONS = {
    *_SCALE_OPTIONS,
    "peft_type", "init_lora_weights", "base_model_name_or_path", "revision", "lora_dropout",
    "modules_to_save", "trainable_token_indices", "ensure_weight_tying",
    # The tensors show these.
    "r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "fan_in_fan_out", "bias",
    # These act only through init_lora_weights, or through an option that is refused.
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "qalora_group_size",
    # These change nothing in a transformers model.
    "task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config",
    "megatron_core", "megatron_config",
}  # fmt: skip
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # The others rewrite the base.


def read_adapter(settings: LoraConfig, open_files: Callable[[str, str], ModelFiles], is_resumed: bool) -> Adapter:
    """Read model.lora.init. Its layers and ranks come from the tensors, since a bare file has no config."""
    name = str(settings.init)
    label = f"model.lora.init={name}"
    path = Path(name).expanduser()
    files = None
    if path.suffix != ".safetensors":
        files = open_files("model.lora.init", name)
        path = files.fetch([WEIGHTS_FILE]) / WEIGHTS_FILE
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key.removeprefix(PREFIX): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        options = recorded_config(path)
        base = _read_base_record(options, metadata)
    except (OSError, SafetensorError, ValueError) as error:
        raise ConfigError(f"Cannot read {label} ({brief(error)}). Give a PEFT folder or a safetensors file.") from None

    _check_options(options, label)
    token_rows = _pop_token_rows(tensors, options, label)
    whole_embeddings = _pop_modules_to_save(tensors, options)
    weights = _lora_weights(tensors, label)
    ranks = _ranks_by_layer(weights, label)
    rank, _ = Counter(ranks.values()).most_common(1)[0]
    if settings.rank not in (0, rank):
        raise ConfigError(f"model.lora.rank={settings.rank}, but {label} has rank {rank}. Leave the rank out.")
    if "lora_alpha" not in options and settings.alpha is None and not is_resumed:
        raise ConfigError(f"{label} does not record its alpha. Set model.lora.alpha to what it was trained with.")
    rank_pattern = {layer: layer_rank for layer, layer_rank in ranks.items() if layer_rank != rank}
    return Adapter(
        layers=list(ranks),
        peft_settings={"r": rank, "rank_pattern": rank_pattern, **_scale_settings(settings, options, rank, label)},
        weights=weights,
        embeddings=whole_embeddings,
        token_rows=token_rows,
        label=label,
        files=files,
        base=base,
        dropout=options.get("lora_dropout") or 0.0,
    )


def write_adapter(hf_model: Any, weights: Mapping[str, Tensor], folder: Path, base: BaseRecord) -> None:
    """Write a PEFT folder. `weights` are the trained ones of `hf_model`, by their names in it."""
    config = copy.copy(hf_model.peft_config[ADAPTER_NAME])
    config.base_model_name_or_path = base.name
    config.revision = base.revision
    config.inference_mode = True
    tensors = {_peft_name(name): tensor for name, tensor in weights.items()}

    embedding, head = embeddings.module_names(hf_model)
    is_tied = embeddings.is_tied(hf_model)
    if embedding + ROWS_SUFFIX in tensors:
        token_ids = hf_model.get_input_embeddings().token_ids
        config.trainable_token_indices = token_ids if is_tied else {embedding: token_ids, head: token_ids}
    elif f"{embedding}.weight" in tensors:
        config.modules_to_save = [embedding, head]
        config.ensure_weight_tying = is_tied
        if is_tied:  # PEFT looks for it under both names.
            tensors[f"{head}.weight"] = tensors[f"{embedding}.weight"].clone()

    config.save_pretrained(folder)
    # The file describes itself, for those who pass it on without its folder.
    saved_config = json.loads((folder / CONFIG_FILE).read_text())
    metadata = {
        "format": "pt",
        CONFIG_FILE: json.dumps(saved_config),
        "base_is_pinned": json.dumps(base.is_pinned),
        "base_fingerprint": base.fingerprint or "",
        "base_overrides": json.dumps(base.overrides),
        "base_vocabulary": str(base.vocabulary),
    }
    save_file({PREFIX + name: tensor for name, tensor in tensors.items()}, folder / WEIGHTS_FILE, metadata)


def _peft_name(name: str) -> str:
    """Return what PEFT's files call one of our parameters, but for the prefix."""
    name = name.replace(f".{ADAPTER_NAME}.weight", ".weight")
    return name.replace(f".{embeddings.TOKEN_ROWS}", ROWS_SUFFIX)


def _read_base_record(options: Mapping[str, Any], metadata: Mapping[str, str]) -> BaseRecord:
    return BaseRecord(
        name=options.get("base_model_name_or_path"),
        revision=options.get("revision"),
        is_pinned=json.loads(metadata.get("base_is_pinned", "false")),
        fingerprint=metadata.get("base_fingerprint"),
        overrides=json.loads(metadata.get("base_overrides", "{}")),
        vocabulary=int(metadata.get("base_vocabulary", 0)),
    )


def _check_options(options: Mapping[str, Any], label: str) -> None:
    """Refuse an adapter that is more than plain LoRA."""
    if options.get("target_parameters"):
        raise ConfigError(
            f"{label} adapts parameters that are in no linear layer, such as a mixture's experts and router "
            f"(target_parameters={sorted(options['target_parameters'])}). Merge it with PEFT."
        )
    refused = []
    if options.get("peft_type", "LORA") != "LORA":
        refused.append("peft_type")
    if options.get("init_lora_weights") not in _PLAIN_INITS:
        refused.append("init_lora_weights")
    refused += [key for key, value in options.items() if value and key not in _KNOWN_OPTIONS]
    if refused:
        key = refused[0]
        raise ConfigError(
            f"{label} has {key}={json.dumps(options[key])}, and only plain LoRA on an unchanged base "
            "can be trained here. Merge it with PEFT, and give the result as model.path."
        )


def _pop_token_rows(tensors: dict[str, Tensor], options: Mapping[str, Any], label: str) -> dict[str, TokenRows]:
    """Take the rows of single tokens out of `tensors`, and return them by the name of their parameter."""
    token_rows = {}
    for key in list(tensors):
        if not key.endswith(ROWS_SUFFIX):
            continue
        module = key.removesuffix(ROWS_SUFFIX)
        rows = tensors.pop(key)
        token_ids = _trainable_token_ids(options, module)
        if not token_ids or len(token_ids) != len(rows):
            raise ConfigError(f"{label} does not record which tokens the rows of {module} are for. Give its folder.")
        token_rows[f"{module}.weight"] = TokenRows(token_ids, rows)
    return token_rows


def _trainable_token_ids(options: Mapping[str, Any], module: str) -> list[int]:
    """Return the module's tokens. PEFT records either one list, or a list for each target."""
    indices = options.get("trainable_token_indices") or []
    if not isinstance(indices, dict):
        return indices
    for target, token_ids in indices.items():
        if matches_target(module, target):
            return token_ids
    return []


def _pop_modules_to_save(tensors: dict[str, Tensor], options: Mapping[str, Any]) -> dict[str, Tensor]:
    """Take the parameters of the modules that were trained whole out of `tensors`, and return them."""
    targets = list(options.get("modules_to_save") or [])
    if targets and options.get("ensure_weight_tying"):
        targets.append("lm_head")  # PEFT takes a tied head off that list, and still saves it.
    parameters = {}
    for key in list(tensors):
        module = key.rpartition(".")[0]
        if any(matches_target(module, target) for target in targets):
            parameters[key] = tensors.pop(key)
    return parameters


def _lora_weights(tensors: Mapping[str, Tensor], label: str) -> dict[tuple[str, str], Tensor]:
    """Return the tensors by their layer, and by lora_A or lora_B. There must be no others."""
    weights = {}
    for key, tensor in tensors.items():
        match = _LORA_KEY.fullmatch(key)
        if not match or tensor.ndim != 2:
            raise ConfigError(f"{label} has `{key}`, which is no LoRA weight of a linear layer. Merge it with PEFT.")
        layer, matrix = match.groups()
        if (layer, matrix) in weights:
            raise ConfigError(f"{label} holds more than one adapter, as at `{key}`. Save the one you want by itself.")
        weights[layer, matrix] = tensor
    return weights


def _ranks_by_layer(weights: Mapping[tuple[str, str], Tensor], label: str) -> dict[str, int]:
    ranks = {layer: len(tensor) for (layer, matrix), tensor in weights.items() if matrix == "lora_A"}
    layers_with_b = {layer for layer, matrix in weights if matrix == "lora_B"}
    if not ranks or ranks.keys() != layers_with_b:
        raise ConfigError(f"{label} is incomplete: each layer needs a lora_A and a lora_B.")
    return ranks


def _scale_settings(settings: LoraConfig, options: Mapping[str, Any], rank: int, label: str) -> dict[str, Any]:
    """Return the settings of PEFT that scale the adapter's product."""
    if "lora_alpha" not in options:
        return {"lora_alpha": alpha_for(settings, rank)}
    if settings.alpha not in (None, options["lora_alpha"]):
        raise ConfigError(
            f"model.lora.alpha={settings.alpha:g}, but {label} has {options['lora_alpha']:g}. Leave it out."
        )
    return {key: options[key] for key in _SCALE_OPTIONS if options.get(key)}
