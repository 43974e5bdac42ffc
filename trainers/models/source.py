"""The configured language model, from which each role's model is built."""

import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from trainers.config.errors import ConfigError
from trainers.config.schema import ModelConfig
from trainers.data.cache import Cache
from trainers.devices import Device
from trainers.models.causal_lm import CausalLM
from trainers.models.critic import Critic
from trainers.models.fast_path import wrap_causal_lm
from trainers.models.hf import overrides
from trainers.models.hf.files import ModelFiles, context_length, sentencepiece_tokenizer
from trainers.models.hf.hub import AskFirst, Hub, ask_alone
from trainers.models.hf.resizing import ResizedWeights, resize
from trainers.models.hf.weight_source import SeededWeights, StoredWeights, WeightSource
from trainers.models.lora import embeddings, nf4
from trainers.models.lora import layers as lora
from trainers.models.lora.adapter import Adapter, Base, new_adapter
from trainers.models.lora.peft_files import read_adapter
from trainers.models.multimodal import freeze_towers
from trainers.planning.shape import Shape

NEW_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for a model from scratch, unless one is given


class ModelSource:
    """The config and tokenizer are read at once, so that data is checked before weights are fetched.

    Models are built for sequences of up to `longest` tokens. An engine then gives them their weights and precision.
    A run that goes on from a checkpoint passes that checkpoint's `record` as `resumed`, which is empty if it has none.
    `tokenizer` takes the place of model.tokenizer. `settings` must be no copy, since engine=auto changes them.
    """

    def __init__(
        self,
        settings: ModelConfig,
        seed: int,
        device: Device,
        cache: Cache,
        run_on_main_process: AskFirst = ask_alone,
        resumed: Mapping[str, Any] | None = None,
        tokenizer: str | None = None,
    ) -> None:
        self.settings, self._seed, self._device, self._resumed = settings, seed, device, resumed
        self._tokenizer_name = tokenizer or settings.tokenizer
        if resumed is None:
            overrides.refuse_unused("model.config", settings.config)
            overrides.refuse_unused("model.shape", settings.shape)
        self._cache, self._ask_first = cache, run_on_main_process
        self._hub = Hub(cache, run_on_main_process, (resumed or {}).get("commits"))
        self.open = functools.partial(ModelFiles, hub=self._hub, trust_remote_code=settings.trust_remote_code)
        self.start = read_adapter(settings.lora, self.open, resumed is not None) if settings.lora.init else None
        trained_on = self.start.base if self.start else Base()
        self.files = self._open_model(trained_on) if settings.path else None  # with none, from scratch
        self._overrides = overrides.merge(trained_on.overrides, settings.config)
        # The config comes before the tokenizer, since its message says more about a wrong folder.
        own_config = self.files.config(self._overrides) if self.files else None
        self.tokenizer = self._open_tokenizer()
        self.config = self._stored_config = own_config or overrides.new_config(settings, self.tokenizer)
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self.added_tokens = range(self.vocabulary, self._wanted_vocabulary(trained_on))
        if self.files and self.added_tokens:
            self.vocabulary = self.added_tokens.stop
            self.config = self.files.config(self.overrides)
        self.context_length = context_length(self.config)
        self._closing_ids: set[int] = set()
        # Release 0.1.0 trained vision towers too, and its checkpoints have no record.
        self._trains_towers = resumed is not None and resumed.get("trains_towers", True)
        self._base: Any = None

    @property
    def overrides(self) -> dict[str, Any]:
        """All that sets the config apart from that in the model's files."""
        if not self.added_tokens:
            return self._overrides
        return overrides.merge(self._overrides, overrides.for_vocabulary(self._stored_config, self.vocabulary))

    @functools.cached_property
    def weight_source(self) -> WeightSource:
        if not self.files:
            return SeededWeights(self.config, self._seed)
        stored = StoredWeights(self.files, self._stored_config)
        return ResizedWeights(stored, self.config, self.files) if self.added_tokens else stored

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
        return eos_ids(self.tokenizer, self.config.get_text_config(), self.generation)

    def end_with(self, token: str, ends_reply: bool = True) -> None:
        """Make a token that the model is taught to end with an EOS, of what is exported too.

        A tokenizer has only one EOS, which is the token that ends a reply.
        """
        index = self.tokenizer.convert_tokens_to_ids(token)
        self._closing_ids.add(index)
        if index not in self.stop_ids:
            self.stop_ids |= {index}
            if ends_reply:
                self.tokenizer.eos_token = token

    @property
    def trained_tokens(self) -> list[int]:
        """The tokens whose rows train beside LoRA, since the base has not learned them."""
        if not self.settings.lora.is_on or self._trains_tables:
            return []
        if self._resumed is not None:
            return self._resumed.get("trained_tokens", [])
        unlearned = self._closing_ids - eos_ids(self.config.get_text_config(), self.generation)
        brought = self.start.token_ids if self.start else set()
        wanted = {*unlearned, *brought, *self.added_tokens, *self._tokens_in_spare_rows}
        return sorted(index for index in wanted if index < self.vocabulary)

    def record(self) -> dict[str, Any]:
        """What a resume needs to read the same files, and to train the same tensors."""
        commits = self._hub.commits
        return {"commits": commits, "trained_tokens": self.trained_tokens, "trains_towers": self._trains_towers}

    def as_base(self) -> Base:
        """Return what an adapter records of this model."""
        name, folder = self.settings.path, Path(self.settings.path).expanduser()
        inherits_pin = self.start is not None and self.start.base.name == name and self.start.base.is_pinned
        return Base(
            name=str(folder.absolute()) if folder.is_dir() else name,
            revision=self._hub.commits.get(name),
            is_pinned=bool(self.settings.revision) or inherits_pin,
            fingerprint=self.fingerprint(),
            overrides=self._overrides,
            vocabulary=self.vocabulary if self.added_tokens else 0,
        )

    def describe(self) -> str:
        settings = self.settings
        size = f" with {self.shape.parameters / 1e6:,.1f}M parameters" if self.shape else ""
        parts = [settings.path or f"a new {self.config.model_type}{size}"]
        if settings.path in self._hub.commits:
            parts.append(f"commit {self._hub.commits[settings.path][:10]}")
        if self.start and self.start.base.overrides:
            parts.append(f"with {self._overrides}")
        if self.added_tokens:
            parts.append(f"resized from {self.added_tokens.start:,} to {self.vocabulary:,} tokens")
        if settings.quantize:
            parts.append(settings.quantize)
        if self.start:
            parts.append(f"LoRA of rank {self.start.settings['r']} from {settings.lora.init}")
            if self.start.dropout:
                parts.append(f"its dropout of {self.start.dropout:g} is off")
        elif settings.lora.is_on:
            parts.append(f"LoRA of rank {settings.lora.rank}")
        if self._trains_tables:
            parts.append("the head and embeddings train too")
        elif self.trained_tokens:
            tokens = " ".join(map(str, self.tokenizer.convert_ids_to_tokens(self.trained_tokens[:3])))
            if len(self.trained_tokens) > 3:
                tokens += " ..."
            parts.append(f"the rows of {tokens} train too")
        return ", ".join(parts)

    def policy(self, temperature: float, longest: int, trainable: bool = True) -> CausalLM:
        """The model as training finds it. Under LoRA, all that this returns share one base."""
        weight_source = None if self._is_quantized(self.config) else self.weight_source
        if not self.settings.lora.is_on:
            hf_model = self._build(weight_source).requires_grad_(trainable)
            if weight_source and not self._trains_towers:
                freeze_towers(hf_model)
            return self._wrap(hf_model, weight_source, temperature, longest)
        is_first = self._base is None
        if is_first:
            self._base = self._build(weight_source).requires_grad_(False)
        hf_model = lora.sharing_weights(self._base)
        if not (trainable or self.start):
            return self._wrap(hf_model, weight_source, temperature, longest)
        adapter = self.start or new_adapter(self.settings.lora, hf_model, self._trains_towers)
        lora.attach(hf_model, adapter, trainable, self._seed)
        own_tables = self._attach_tables(hf_model, weight_source, trainable)
        is_vouched_for = self.settings.lora.trust_base or self._resumed is not None
        if self.start and is_first and not is_vouched_for:  # last, since the checks of shapes say more
            self._check_base(self.start)
        return self._wrap(hf_model, weight_source, temperature, longest, own_tables)

    def critic(self, longest: int, files: ModelFiles | None) -> Critic:
        """On the policy's weights, or on those of `files`, whose score head it keeps if they have one."""
        if files is None:
            return Critic(self.policy(1.0, longest))
        config, optional = files.config({}), ["lm_head.weight", "embed_out.weight"]
        weight_source = None if self._is_quantized(config) else StoredWeights(files, config, optional)
        hf_model = (
            weight_source.build_empty(self._device.torch_device)
            if weight_source
            else self._load(files, config, optional=optional)
        )
        if self.settings.lora.is_on:
            rank = self.start.settings["r"] if self.start else None
            adapter = new_adapter(self.settings.lora, hf_model, self._trains_towers, rank)
            lora.attach(hf_model.requires_grad_(False), adapter, trainable=True, seed=self._seed)
        heads = [tensor[:] for name, tensor in files.tensors() if name == "score.weight" and tensor.get_shape()[0] == 1]
        return Critic(self._wrap(hf_model, weight_source, 1.0, longest), *heads)

    def release(self) -> None:
        """Once all roles are built. An engine may have made its own copies of the base."""
        self._base = None

    def unadapted(self) -> tuple[Any, Any]:
        """Return a stock model and the weights of the files, since those in memory may be rounded or quantized."""
        if not (self.files and getattr(self.config, "quantization_config", None)):
            return self.weight_source.skeleton, self.weight_source.read()
        config = self.files.config(self._overrides)
        plain = self.files.weights(AutoModelForCausalLM, "a causal LM", config=config, dtype=torch.float32)
        resize(plain, self.added_tokens)
        return plain, plain.state_dict().items()

    def open_critic(self, path: str, longest: int) -> ModelFiles:
        """A critic reads the policy's token ids, and they must mean the same to it."""
        files = self.open("algo.critic_path", path)
        length = context_length(files.config({}))
        if length and length < longest:
            raise ConfigError(f"{files.label} has a context of {length} tokens, and samples need {longest}.")
        if self.tokenizer.get_vocab().items() - files.tokenizer("Save it with the model.").get_vocab().items():
            raise ConfigError(f"{files.label} has another vocabulary than the policy. Give a model of its family.")
        return files

    def _open_model(self, trained_on: Base) -> ModelFiles:
        path, revision = self.settings.path, self.settings.revision
        if revision and Path(path).expanduser().is_dir():
            raise ConfigError(f"model.revision has no effect on a folder, which model.path={path} is. Leave it out.")
        if trained_on.name == path and self._resumed is None:
            revision = revision or trained_on.revision
        return self.open("model.path", path, revision=revision)

    def _check_base(self, start: Adapter) -> None:
        """The first rank judges for all, since that may take a download, and nodes differ in what they can reach."""
        open_alone = functools.partial(ModelFiles, hub=Hub(self._cache), trust_remote_code=False)
        self._ask_first(lambda: start.check_base(self.settings.path, self.fingerprint(), open_alone))

    def _open_tokenizer(self) -> Any:
        """An adapter's folder has the tokenizer and chat template that it was trained with."""
        name = self._tokenizer_name
        if name:
            path = Path(name).expanduser()
            return sentencepiece_tokenizer(path) if path.is_file() else self.open("model.tokenizer", name).tokenizer()
        if self.start and self.start.files and (self.start.files.folder / "tokenizer_config.json").exists():
            return self.start.files.tokenizer()
        return (self.files or self.open("model.tokenizer", NEW_TOKENIZER)).tokenizer()

    def _wanted_vocabulary(self, trained_on: Base) -> int:
        if self.settings.resize_embeddings and self.files:
            return max(max(self.tokenizer.get_vocab().values()) + 1, trained_on.vocabulary)
        return trained_on.vocabulary

    @functools.cached_property
    def _tokens_in_spare_rows(self) -> set[int]:
        """Some models, such as Qwen's, have more rows than tokens. A new token then needs no new row."""
        if not (self.settings.resize_embeddings and self._tokenizer_name and self.files):
            return set()
        if not (self.files.folder / "tokenizer_config.json").exists():
            return set()
        return set(self.tokenizer.get_vocab().values()) - set(self.files.tokenizer().get_vocab().values())

    @property
    def _trains_tables(self) -> bool:
        return self.settings.lora.train_embeddings or bool(self.start and self.start.tables)

    def _attach_tables(self, hf_model: Any, weight_source: WeightSource | None, trainable: bool) -> Collection[str]:
        """Returns the names of the base's parameters that the model now has values of its own for."""
        if trainable or not self.start:
            is_whole, token_ids = self._trains_tables, self.trained_tokens
        else:
            is_whole, token_ids = bool(self.start.tables), sorted(self.start.token_ids)
        if not (is_whole or token_ids):
            return ()
        shared = embeddings.parameters_of(hf_model)
        base = (
            dict(weight_source.read(shared))
            if weight_source
            else {name: table.detach().cpu() for name, table in shared.items()}
        )
        values = embeddings.starting_values(hf_model, base, self.start)
        if is_whole:
            embeddings.attach_whole(hf_model, values, trainable)
            return list(values)
        embeddings.attach_rows(hf_model, values, token_ids, trainable)
        return ()

    def _is_quantized(self, config: Any) -> bool:
        """Then transformers loads it whole, since only its quantizers know the tensors."""
        return bool(self.settings.quantize or getattr(config, "quantization_config", None))

    def _build(self, weight_source: WeightSource | None) -> Any:
        if weight_source:
            return weight_source.build_empty(self._device.torch_device)
        assert self.files
        hf_model = self._load(self.files, self._stored_config)
        resize(hf_model, self.added_tokens)
        return hf_model

    def _load(self, files: ModelFiles, config: Any, **options: Any) -> Any:
        load = functools.partial(
            files.weights, AutoModelForCausalLM, "a causal LM", config=config, dtype=torch.float32, **options
        )
        return (
            nf4.load(load, self._device.torch_device)
            if self.settings.quantize
            else load().to(self._device.torch_device)
        )

    def _wrap(
        self,
        hf_model: Any,
        weight_source: WeightSource | None,
        temperature: float,
        longest: int,
        own: Collection[str] = (),
    ) -> CausalLM:
        """The parameters named in `own` have their values already."""
        model = wrap_causal_lm(hf_model, temperature, longest)
        if weight_source:  # A function, which copies of the model share.
            model.read = lambda wanted: (item for item in weight_source.read(wanted) if item[0] not in own)
        if self.settings.gradient_checkpointing:
            model.checkpoint_layers()
        return model


def eos_ids(*holders: Any) -> frozenset[int]:
    """Return the tokens that these tokenizers or configs call an end of sequence."""
    found: set[int] = set()
    for holder in holders:
        ids = getattr(holder, "eos_token_id", None)
        if ids is not None:
            found.update(ids if isinstance(ids, list) else [ids])
    return frozenset(found)
