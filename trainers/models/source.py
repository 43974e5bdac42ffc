"""The configured language model, from which each role's model is built."""

import functools
import logging
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from trainers.config.errors import ConfigError
from trainers.config.schema import ModelConfig
from trainers.data.cache import Cache
from trainers.devices import Device
from trainers.models import lora, nf4
from trainers.models.adapter import new_adapter, read_adapter
from trainers.models.causal_lm import CausalLM
from trainers.models.critic import Critic
from trainers.models.files import ModelFiles, context_length
from trainers.models.paths import choose_path

log = logging.getLogger(__name__)


class ModelSource:
    """The config and tokenizer are read at once, so that data is checked before weights are fetched.

    Models are built in fp32, for sequences of up to `longest` tokens. An engine then sets their precision.
    """

    def __init__(self, settings: ModelConfig, device: Device, cache: Cache) -> None:
        self.settings, self._device = settings, device
        self.open = functools.partial(ModelFiles, cache=cache, trust_remote_code=settings.trust_remote_code)
        self.files = self.open("model.path", settings.path)
        self.config = self.files.config(settings.config)
        self.context_length = context_length(self.config)
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self.start = read_adapter(settings.lora, self.open) if settings.lora.init else None
        self.tokenizer = self._tokenizer_files().tokenizer()
        self._base: Any = None
        if settings.config and settings.lora.is_on:
            log.warning(
                "An adapter does not record model.config. Give its base the same overrides wherever you load it."
            )

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that any of the model's files calls an end of sequence."""
        holders = [self.tokenizer, self.config.get_text_config()]
        if (self.files.folder / "generation_config.json").exists():
            holders.append(GenerationConfig.from_pretrained(self.files.folder))
        found = [getattr(holder, "eos_token_id", None) for holder in holders]
        return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))

    def end_with(self, token: str) -> None:
        """Make a token that the model is taught to end with an EOS, of what is exported too."""
        if (index := self.tokenizer.convert_tokens_to_ids(token)) not in self.stop_ids:
            self.stop_ids |= {index}
            self.tokenizer.eos_token = token

    def describe(self) -> str:
        settings = self.settings
        parts = [settings.path, settings.quantize]
        if settings.lora.is_on:
            rank = self.start.settings["r"] if self.start else settings.lora.rank
            parts.append(f"LoRA of rank {rank}" + (f" from {settings.lora.init}" if self.start else ""))
        return ", ".join(filter(None, parts))

    def policy(self, temperature: float, longest: int, trainable: bool = True) -> CausalLM:
        """The model as training finds it. Under LoRA, all that this returns share one base."""
        if not self.settings.lora.is_on:
            stock = self._load(self.files, self.config).requires_grad_(trainable)
        else:
            if is_first := self._base is None:
                self._base = self._load(self.files, self.config).requires_grad_(False)
            stock = lora.sharing_weights(self._base)
            if trainable or self.start:
                lora.attach(stock, self.start or new_adapter(self.settings.lora, stock), trainable)
            if self.start and is_first:  # after `attach`, whose check of shapes says more
                self.start.check_base(self.settings.path, self.files.fingerprint())
        return self._wrap(stock, temperature, longest)

    def critic(self, longest: int, files: ModelFiles | None) -> Critic:
        """On the policy's weights, or on those of `files`, whose score head it keeps if they have one."""
        if files is None:
            return Critic(self.policy(1.0, longest))
        stock = self._load(files, files.config({}), optional=["lm_head.weight", "embed_out.weight"])
        if self.settings.lora.is_on:
            settings = self.settings.lora
            adapter = new_adapter(settings, stock, self.start.settings["r"] if self.start else None)
            lora.attach(stock.requires_grad_(False), adapter, trainable=True)
        heads = [tensor[:] for name, tensor in files.tensors() if name == "score.weight" and tensor.get_shape()[0] == 1]
        return Critic(self._wrap(stock, 1.0, longest), *heads)

    def open_critic(self, path: str, longest: int) -> ModelFiles:
        """A critic reads the policy's token ids, and they must mean the same to it."""
        files = self.open("algo.critic_path", path)
        length = context_length(files.config({}))
        if length and length < longest:
            raise ConfigError(f"{files.label} has a context of {length} tokens, and samples need {longest}.")
        if self.tokenizer.get_vocab().items() - files.tokenizer("Save it with the model.").get_vocab().items():
            raise ConfigError(f"{files.label} has another vocabulary than the policy. Give a model of its family.")
        return files

    def _tokenizer_files(self) -> ModelFiles:
        """An adapter's folder has the tokenizer and chat template that it was trained with."""
        if self.settings.tokenizer:
            return self.open("model.tokenizer", self.settings.tokenizer)
        if self.start and self.start.files and (self.start.files.folder / "tokenizer_config.json").exists():
            return self.start.files
        return self.files

    def _load(self, files: ModelFiles, config: Any, **options: Any) -> Any:
        load = functools.partial(
            files.weights, AutoModelForCausalLM, "a causal LM", config=config, dtype=torch.float32, **options
        )
        return nf4.load(load, self._device.place) if self.settings.quantize else load().to(self._device.place)

    def _wrap(self, stock: Any, temperature: float, longest: int) -> CausalLM:
        model = choose_path(stock, temperature, longest)
        if self.settings.gradient_checkpointing:
            model.checkpoint_layers()
        return model
