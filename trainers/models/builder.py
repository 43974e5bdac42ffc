"""Builds the model of each role: a stock model, with any adapter attached, wrapped to run over packs."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from trainers.config.errors import ConfigError
from trainers.config.schema import ModelConfig
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.models.critic import Critic
from trainers.models.fast_path import wrap_causal_lm
from trainers.models.hf.files import ModelFiles
from trainers.models.hf.loader import ModelLoader
from trainers.models.lora import embeddings, layers
from trainers.models.lora.adapter import Adapter, new_adapter
from trainers.models.routers import find_routers
from trainers.models.vision.encoder import ImageEncoder
from trainers.models.vision.processor import ImageProcessor
from trainers.models.vision.towers import freeze_towers, tower_module_names

HEAD_WEIGHTS = ("lm_head.weight", "embed_out.weight")  # A critic's files need not have them.


class ModelBuilder:
    """Under LoRA, all the policies that it builds share one base. `adapter` is the one that training goes on from."""

    def __init__(
        self, settings: ModelConfig, loader: ModelLoader, adapter: Adapter | None, seed: int, trains_towers: bool
    ) -> None:
        self._settings = settings
        self._loader = loader
        self._adapter = adapter
        self._seed = seed
        self._trains_towers = trains_towers
        self._shared_base: Any = None
        self._leaves_nf4_to_engine = False
        self._frozen_encoder: ImageEncoder | None = None  # It serves every role that has the base's own tower.
        self.image_processor: ImageProcessor | None = None
        self.router_loss = 0.0
        self.is_on_fast_path = False  # Building a policy shows it.

    def leave_nf4_to_engine(self) -> None:
        """Build models unquantized, for an engine that quantizes each weight as it shards it."""
        self._leaves_nf4_to_engine = self._loader.to_nf4
        self._loader.to_nf4 = False

    @property
    def trains_embeddings(self) -> bool:
        """Whether the whole embedding and head train beside LoRA."""
        return self._settings.lora.train_embeddings or bool(self._adapter and self._adapter.embeddings)

    def is_reference_the_base(self, trained_tokens: list[int]) -> bool:
        """Return whether the reference is the actor with its adapter off."""
        is_new_adapter = self._settings.lora.is_on and self._adapter is None
        return is_new_adapter and not (self.trains_embeddings or trained_tokens)

    def policy(self, temperature: float, longest: int, trainable: bool, trained_tokens: list[int]) -> CausalLM:
        """Return an actor, or if it is not `trainable` a reference. Under LoRA, the rows of `trained_tokens` train."""
        if not self._settings.lora.is_on:
            hf_model = self._loader.build().requires_grad_(trainable)
            if not self._loader.is_quantized and not self._trains_towers:
                freeze_towers(hf_model)
            return self._wrap(hf_model, self._loader, temperature, longest)

        if self._shared_base is None:
            self._shared_base = self._loader.build().requires_grad_(False)
        hf_model = layers.copy_sharing_weights(self._shared_base)
        if not trainable and self._adapter is None:  # A new adapter starts as no change, so the base is the reference.
            return self._wrap(hf_model, self._loader, temperature, longest)

        adapter = self._adapter or new_adapter(self._settings.lora, hf_model, self._trains_towers)
        layers.attach(hf_model, adapter, trainable, self._seed)
        already_loaded = self._attach_embeddings(hf_model, trainable, trained_tokens)
        if trainable and self._settings.lora.dropout:
            layers.add_dropout(hf_model, self._settings.lora.dropout)
        return self._wrap(hf_model, self._loader, temperature, longest, already_loaded)

    def critic(self, files: ModelFiles, longest: int) -> Critic:
        """Return a critic on the weights of `files`. It keeps their score head, if they have one of a single class."""
        loader = ModelLoader(
            files, files.config({}), self._loader.device, to_nf4=self._loader.to_nf4, optional=HEAD_WEIGHTS
        )
        hf_model = loader.build()
        if self._settings.lora.is_on:
            rank = self._adapter.rank if self._adapter else None
            adapter = new_adapter(self._settings.lora, hf_model, self._trains_towers, rank)
            hf_model.requires_grad_(False)
            layers.attach(hf_model, adapter, trainable=True, seed=self._seed)
        elif not self._trains_towers:
            freeze_towers(hf_model)
        body = self._wrap(hf_model, loader, temperature=1.0, longest=longest)
        return Critic(body, head_weight=_score_head(files))

    def scorer(self, longest: int, trained_tokens: list[int]) -> Critic:
        """Return the actor under a score head, which is that of its files if they are a reward model's."""
        self._loader.optional = HEAD_WEIGHTS
        body = self.policy(1.0, longest, trainable=True, trained_tokens=trained_tokens)
        files = self._loader.files
        return Critic(body, head_weight=_score_head(files) if files else None, has_bias=False)

    def frozen(self, files: ModelFiles, temperature: float, longest: int) -> CausalLM:
        """Return another language model as its files have it, with no adapter, to be only read."""
        loader = ModelLoader(files, files.config({}), self._loader.device)
        model = self._wrap(loader.build().requires_grad_(False), loader, temperature, longest)
        model.leaves_nf4_to_engine = False
        return model

    def release(self) -> None:
        self._shared_base = None

    def _attach_embeddings(self, hf_model: Any, trainable: bool, trained_tokens: list[int]) -> Collection[str]:
        """Give the model the embedding and head, or the rows of them, that it does not share with the base.

        Returns the names of the base's parameters that now have their values.
        """
        is_whole = self.trains_embeddings
        token_ids = trained_tokens
        if self._adapter and not trainable:  # A reference has only what the adapter brings.
            is_whole = bool(self._adapter.embeddings)
            token_ids = sorted(self._adapter.token_ids)
        if not is_whole and not token_ids:
            return ()

        shared = embeddings.named_parameters(hf_model)
        if self._loader.is_quantized:
            base_values = {name: parameter.detach().cpu() for name, parameter in shared.items()}
        else:
            base_values = dict(self._loader.weight_source.read(shared))
        values = embeddings.starting_values(hf_model, base_values, self._adapter)
        if is_whole:
            embeddings.attach_whole(hf_model, values, trainable)
            return list(values)
        embeddings.attach_rows(hf_model, values, token_ids, trainable)
        return ()

    def _wrap(
        self, hf_model: Any, loader: ModelLoader, temperature: float, longest: int, already_loaded: Collection[str] = ()
    ) -> CausalLM:
        # It is a closure, so that a deep copy of the model shares the loader.
        def read_weights(wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
            for name, value in loader.weight_source.read(wanted):
                if name not in already_loaded:
                    yield name, value

        model = wrap_causal_lm(hf_model, temperature, longest)
        model.leaves_nf4_to_engine = self._leaves_nf4_to_engine
        model.has_dropout = bool(self._settings.lora.dropout)
        if loader is self._loader:
            self.is_on_fast_path = isinstance(model, PackedLM)
        if loader is self._loader and self.router_loss:
            if not find_routers(hf_model):
                raise ConfigError("This model does not say which modules are its routers. Set model.router_loss=0.")
            model.router_loss = self.router_loss
        if self.image_processor:
            self._give_image_encoder(model, loader, self.image_processor)
        if not loader.is_quantized:
            model.read_weights = read_weights
        if self._settings.gradient_checkpointing:
            model.checkpoint_layers()
        return model

    def _give_image_encoder(self, model: CausalLM, loader: ModelLoader, processor: ImageProcessor) -> None:
        hf_model = model.hf_model
        label = loader.files.label if loader.files else "The model"
        towers = tower_module_names(hf_model)
        if not (towers and processor.serves(hf_model.config)):
            raise ConfigError(f"The rows have images, and {label} has no vision tower that reads the policy's tokens.")
        if not isinstance(model, PackedLM):
            raise ConfigError(f"Images need the fast path, which {label} does not take, for the reason above.")
        parameters = [parameter for name in towers for parameter in hf_model.get_submodule(name).parameters(False)]
        is_frozen = not any(parameter.requires_grad for parameter in parameters)
        is_base = is_frozen and loader is self._loader and towers.isdisjoint(layers.adapted_layers(hf_model))
        if is_base and not self._frozen_encoder:
            self._frozen_encoder = ImageEncoder(processor, is_frozen)
        model.image_encoder = self._frozen_encoder if is_base else ImageEncoder(processor, is_frozen)


def _score_head(files: ModelFiles) -> Tensor | None:
    for name, tensor in files.lazy_tensors():
        if name == "score.weight" and tensor.get_shape()[0] == 1:
            return tensor[:]
    return None
