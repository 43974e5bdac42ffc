"""The configured language model, from which each role's model is built."""

import functools
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import ModelConfig
from trainers.config.shape import Shape
from trainers.data.cache import Cache
from trainers.devices import Device
from trainers.models import lora, nf4
from trainers.models.adapter import new_adapter, read_adapter
from trainers.models.causal_lm import CausalLM
from trainers.models.critic import Critic
from trainers.models.files import ModelFiles, context_length, sentencepiece_tokenizer
from trainers.models.origin import Origin, Seeded, Stored
from trainers.models.paths import choose_path

log = logging.getLogger(__name__)

NEW_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for a model from scratch, unless one is given


class ModelSource:
    """The config and tokenizer are read at once, so that data is checked before weights are fetched.

    Models are built for sequences of up to `longest` tokens. An engine then gives them their weights and precision.
    """

    def __init__(self, settings: ModelConfig, seed: int, device: Device, cache: Cache) -> None:
        self.settings, self._seed, self._device = settings, seed, device
        self.open = functools.partial(ModelFiles, cache=cache, trust_remote_code=settings.trust_remote_code)
        self.files = self.open("model.path", settings.path) if settings.path else None  # with none, from scratch
        own_config = self.files and self.files.config(settings.config)
        self.start = read_adapter(settings.lora, self.open) if settings.lora.init else None
        self.tokenizer = self._open_tokenizer()
        self.config = own_config or _new_config(settings, self.tokenizer)
        self.context_length = context_length(self.config)
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self._base: Any = None
        if settings.config and settings.lora.is_on:
            log.warning(
                "An adapter does not record model.config. Give its base the same overrides wherever you load it."
            )

    @functools.cached_property
    def origin(self) -> Origin:
        return Stored(self.files, self.config) if self.files else Seeded(self.config, self._seed)

    @functools.cached_property
    def generation(self) -> Any:
        if self.files and (self.files.folder / "generation_config.json").exists():
            return GenerationConfig.from_pretrained(self.files.folder)
        return GenerationConfig.from_model_config(self.config)

    @property
    def shape(self) -> Shape | None:
        return Shape.of(self.config.to_dict())

    def fetch(self) -> None:
        if self.files:
            self.files.fetch_weights()

    def fingerprint(self) -> str | None:
        return self.files.fingerprint() if self.files else None

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that any of the model's files calls an end of sequence."""
        holders = [self.tokenizer, self.config.get_text_config(), self.generation]
        found = [getattr(holder, "eos_token_id", None) for holder in holders]
        return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))

    def end_with(self, token: str) -> None:
        """Make a token that the model is taught to end with an EOS, of what is exported too."""
        if (index := self.tokenizer.convert_tokens_to_ids(token)) not in self.stop_ids:
            self.stop_ids |= {index}
            self.tokenizer.eos_token = token

    def describe(self) -> str:
        settings = self.settings
        size = f" with {self.shape.parameters / 1e6:,.1f}M parameters" if self.shape else ""
        parts = [settings.path or f"a new {self.config.model_type}{size}", settings.quantize]
        if settings.lora.is_on:
            rank = self.start.settings["r"] if self.start else settings.lora.rank
            parts.append(f"LoRA of rank {rank}" + (f" from {settings.lora.init}" if self.start else ""))
        return ", ".join(filter(None, parts))

    def policy(self, temperature: float, longest: int, trainable: bool = True) -> CausalLM:
        """The model as training finds it. Under LoRA, all that this returns share one base."""
        origin = None if self._is_quantized(self.config) else self.origin
        if not self.settings.lora.is_on:
            stock = self._build(origin, self.files, self.config).requires_grad_(trainable)
        else:
            if is_first := self._base is None:
                self._base = self._build(origin, self.files, self.config).requires_grad_(False)
            stock = lora.sharing_weights(self._base)
            if trainable or self.start:
                lora.attach(stock, self.start or new_adapter(self.settings.lora, stock), trainable, self._seed)
            if self.start and is_first:  # after `attach`, whose check of shapes says more
                self.start.check_base(self.settings.path, self.fingerprint())
        return self._wrap(stock, origin, temperature, longest)

    def critic(self, longest: int, files: ModelFiles | None) -> Critic:
        """On the policy's weights, or on those of `files`, whose score head it keeps if they have one."""
        if files is None:
            return Critic(self.policy(1.0, longest))
        config, optional = files.config({}), ["lm_head.weight", "embed_out.weight"]
        origin = None if self._is_quantized(config) else Stored(files, config, optional)
        stock = self._build(origin, files, config, optional=optional)
        if self.settings.lora.is_on:
            settings = self.settings.lora
            adapter = new_adapter(settings, stock, self.start.settings["r"] if self.start else None)
            lora.attach(stock.requires_grad_(False), adapter, trainable=True, seed=self._seed)
        heads = [tensor[:] for name, tensor in files.tensors() if name == "score.weight" and tensor.get_shape()[0] == 1]
        return Critic(self._wrap(stock, origin, 1.0, longest), *heads)

    def release(self) -> None:
        """Once all roles are built. An engine may have made its own copies of the base."""
        self._base = None

    def open_critic(self, path: str, longest: int) -> ModelFiles:
        """A critic reads the policy's token ids, and they must mean the same to it."""
        files = self.open("algo.critic_path", path)
        length = context_length(files.config({}))
        if length and length < longest:
            raise ConfigError(f"{files.label} has a context of {length} tokens, and samples need {longest}.")
        if self.tokenizer.get_vocab().items() - files.tokenizer("Save it with the model.").get_vocab().items():
            raise ConfigError(f"{files.label} has another vocabulary than the policy. Give a model of its family.")
        return files

    def _open_tokenizer(self) -> Any:
        """An adapter's folder has the tokenizer and chat template that it was trained with."""
        if name := self.settings.tokenizer:
            path = Path(name).expanduser()
            return sentencepiece_tokenizer(path) if path.is_file() else self.open("model.tokenizer", name).tokenizer()
        if self.start and self.start.files and (self.start.files.folder / "tokenizer_config.json").exists():
            return self.start.files.tokenizer()
        return (self.files or self.open("model.tokenizer", NEW_TOKENIZER)).tokenizer()

    def _is_quantized(self, config: Any) -> bool:
        """Then transformers loads it whole, since only its quantizers know the tensors."""
        return bool(self.settings.quantize or getattr(config, "quantization_config", None))

    def _build(self, origin: Origin | None, files: ModelFiles | None, config: Any, **options: Any) -> Any:
        if origin:
            return origin.hollow(self._device.place)
        assert files
        load = functools.partial(
            files.weights, AutoModelForCausalLM, "a causal LM", config=config, dtype=torch.float32, **options
        )
        return nf4.load(load, self._device.place) if self.settings.quantize else load().to(self._device.place)

    def _wrap(self, stock: Any, origin: Origin | None, temperature: float, longest: int) -> CausalLM:
        model = choose_path(stock, temperature, longest)
        if origin:
            model.read = lambda wanted: origin.read(wanted)  # a function, which copies of the model share
        if self.settings.gradient_checkpointing:
            model.checkpoint_layers()
        return model


def _new_config(settings: ModelConfig, tokenizer: Any) -> Any:
    values = {
        "vocab_size": len(tokenizer),
        **{f"{k}_token_id": getattr(tokenizer, f"{k}_token_id") for k in ("bos", "eos")},
    }
    values |= settings.shape | settings.config
    try:
        kind = values.pop("model_type")
        if unknown := [key for key in values if not hasattr(AutoConfig.for_model(kind), key)]:
            raise ConfigError(f"model.config.{unknown[0]} is not in a {kind}'s config.")
        return AutoConfig.for_model(kind, **values)
    except ConfigError:
        raise
    except Exception as error:  # a config class validates with errors of its own
        raise ConfigError(f"model.shape and model.config make no model ({brief(error)}).") from error
