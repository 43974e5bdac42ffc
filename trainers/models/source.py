"""The configured language model: its files, config and tokenizer, and what a run records of them."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from trainers.config.errors import ConfigError
from trainers.config.schema import ModelConfig
from trainers.data.cache import Cache
from trainers.devices import Device
from trainers.models.builder import ModelBuilder
from trainers.models.causal_lm import CausalLM
from trainers.models.critic import Critic
from trainers.models.hf import overrides
from trainers.models.hf.files import ModelFiles, context_length
from trainers.models.hf.hub import Hub, RunOnMainProcess, run_here
from trainers.models.hf.loader import ModelLoader
from trainers.models.hf.tokenizer import eos_ids, open_tokenizer
from trainers.models.lora.adapter import Adapter, BaseRecord
from trainers.models.lora.peft_files import read_adapter
from trainers.models.vision.families import FAMILIES
from trainers.models.vision.processor import ImageProcessor
from trainers.planning.shape import Shape


class ModelSource:
    """What an algorithm asks for its tokenizer and its models.

    The config and the tokenizer are read at once, so that data is checked before any weights are fetched.

    Args:
        settings: The run's own object and no copy, since engine=auto changes it later.
        resumed: The `record` of the checkpoint that the run goes on from. It is empty if the checkpoint has none.
        tokenizer: A name that takes the place of model.tokenizer.
    """

    def __init__(
        self,
        settings: ModelConfig,
        seed: int,
        device: Device,
        cache: Cache,
        run_on_main_process: RunOnMainProcess = run_here,
        resumed: Mapping[str, Any] | None = None,
        tokenizer: str | None = None,
    ) -> None:
        self.settings = settings
        self._cache = cache
        self._run_on_main_process = run_on_main_process
        self._resumed = resumed
        self._tokenizer_name = tokenizer or settings.tokenizer
        self._closing_ids: set[int] = set()
        # Release 0.1.0 trained vision towers too, and its checkpoints have no record.
        self._trains_towers = not settings.freeze_vision or (resumed is not None and resumed.get("trains_towers", True))
        # Where a record lacks this, its run had no balancing loss.
        self._balances_experts = resumed is None or resumed.get("balances_experts", False)
        if resumed is None:
            overrides.refuse_unused("model.config", settings.config)
            overrides.refuse_unused("model.shape", settings.shape)

        self._hub = Hub(cache, run_on_main_process, commits=(resumed or {}).get("commits"))
        self.open = functools.partial(ModelFiles, hub=self._hub, trust_remote_code=settings.trust_remote_code)
        self._adapter: Adapter | None = None
        if settings.lora.init:
            self._adapter = read_adapter(settings.lora, self.open, is_resumed=resumed is not None)
        adapter_base = self._adapter.base if self._adapter else BaseRecord()
        self.files = self._open_model(adapter_base)

        self._given_overrides = overrides.merge(adapter_base.overrides, settings.config)
        # The config is read before the tokenizer, since its message says more about a wrong folder.
        stored_config = self.files.config(self._given_overrides) if self.files else None
        adapter_files = self._adapter.files if self._adapter else None
        self.tokenizer = open_tokenizer(self._tokenizer_name, adapter_files, self.files, self.open)
        stored_config = stored_config or overrides.new_config(settings, self.tokenizer)

        self.config = stored_config
        self.overrides = self._given_overrides  # all that sets `config` apart from the one in the model's files
        self.vocabulary: int = stored_config.get_text_config().vocab_size
        self.added_tokens = range(self.vocabulary, self._wanted_vocabulary(adapter_base))
        if self.files and self.added_tokens:
            self.vocabulary = self.added_tokens.stop
            self.overrides = overrides.merge(self.overrides, overrides.for_vocabulary(stored_config, self.vocabulary))
            self.config = self.files.config(self.overrides)
        self.context_length = context_length(self.config)

        self.image_processor = self._open_image_processor()
        self.loader = ModelLoader(
            self.files,
            self.config,
            device.torch_device,
            seed=seed,
            to_nf4=bool(settings.quantize),
            stored_config=stored_config,
            keeps_towers=self._keeps_towers(),
        )
        self._builder = ModelBuilder(settings, self.loader, self._adapter, seed, self._trains_towers)
        self._builder.router_loss = self._router_loss()
        self._is_base_accepted = settings.lora.trust_base or resumed is not None

    # Models

    def fetch(self) -> None:
        """Download the weights, if they are on the hub."""
        if self.files:
            self.files.fetch_weights()

    def policy(self, temperature: float, longest: int, trainable: bool = True) -> CausalLM:
        """Return the model as training finds it, for sequences of up to `longest` tokens.

        An engine then gives it its weights and precision.
        """
        model = self._builder.policy(temperature, longest, trainable, self.trained_tokens)
        self._check_base()  # This comes last, since the checks of shapes say more.
        return model

    def scorer(self, longest: int) -> Critic:
        """Return the model as a reward model, with a score head in place of its own."""
        model = self._builder.scorer(longest, self.trained_tokens)
        self._check_base()
        return model

    def frozen(self, files: ModelFiles, temperature: float, longest: int) -> CausalLM:
        """Return the language model in `files`, such as a teacher."""
        return self._builder.frozen(files, temperature, longest)

    @property
    def is_reference_the_base(self) -> bool:
        """Whether the model as training finds it is the actor with its adapter off."""
        return self._builder.is_reference_the_base(self.trained_tokens)

    def critic(self, longest: int, files: ModelFiles | None) -> Critic:
        """Return a critic on the weights of `files`, or without them on the policy's."""
        if files is None:
            return Critic(self.policy(temperature=1.0, longest=longest))
        return self._builder.critic(files, longest)

    def open_relative(self, key: str, path: str, longest: int) -> ModelFiles:
        """Open the files of a model that reads the policy's token ids, which must mean the same to it."""
        files = self.open(key, path)
        length = context_length(files.config({}))
        if length and length < longest:
            raise ConfigError(f"{files.label} has a context of {length} tokens, and samples need {longest}.")
        other_vocabulary = files.tokenizer("Save it with the model.").get_vocab()
        if self.tokenizer.get_vocab().items() - other_vocabulary.items():
            raise ConfigError(f"{files.label} has another vocabulary than the policy. Give a model of its family.")
        return files

    def open_language_model(self, key: str, path: str, longest: int) -> ModelFiles:
        """Open a relative that gives log-probs of the policy's tokens, such as a teacher."""
        files = self.open_relative(key, path, longest)
        config = files.config({})
        if any(name.endswith("Classification") for name in config.architectures or ()):
            raise ConfigError(f"{files.label} is a {config.architectures[0]}. Give a causal LM.")
        rows = config.get_text_config().vocab_size
        if rows < self.vocabulary:
            raise ConfigError(
                f"{files.label} has a vocabulary of {rows:,} embeddings, and the policy can draw {self.vocabulary:,} "
                "tokens. Give a model that has as many."
            )
        return files

    def use_images(self) -> None:
        """Call this before any model is built, if the rows have images."""
        self._builder.image_processor = self.image_processor
        if self._resumed is None and self._adapter is None:
            self.loader.keeps_towers = True

    def leave_nf4_to_engine(self) -> None:
        """Call this before any model is built, if the engine shards weights."""
        self._builder.leave_nf4_to_engine()

    def release(self) -> None:
        """Let go of the base that LoRA's roles share, once all are built. An engine may have made its own copies."""
        self._builder.release()

    # Tokens

    @functools.cached_property
    def generation_config(self) -> Any:
        if self.files and self.files.has("generation_config.json"):
            return GenerationConfig.from_pretrained(self.files.folder)
        return GenerationConfig.from_model_config(self.config)

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that any of the model's files calls an end of sequence, and those that `end_with` adds."""
        return eos_ids(self.tokenizer, self.config.get_text_config(), self.generation_config)

    def end_with(self, token: str, ends_reply: bool = True) -> None:
        """Make a token that the model is taught to end with an EOS, also of the exported model.

        A tokenizer has only one EOS, which is the token that ends a reply.
        """
        token_id = self.tokenizer.convert_tokens_to_ids(token)
        self._closing_ids.add(token_id)
        if token_id not in self.stop_ids:
            self.stop_ids |= {token_id}
            if ends_reply:
                self.tokenizer.eos_token = token

    @property
    def trained_tokens(self) -> list[int]:
        """The tokens whose rows of the embedding and the head train beside LoRA, since the base never learned them."""
        if not self.settings.lora.is_on or self._builder.trains_embeddings:
            return []
        if self._resumed is not None:
            return self._resumed.get("trained_tokens", [])
        token_ids = self._closing_ids - eos_ids(self.config.get_text_config(), self.generation_config)
        token_ids.update(self.added_tokens)
        token_ids.update(self._new_tokens_in_spare_rows)
        if self._adapter:
            token_ids.update(self._adapter.token_ids)
        return sorted(token_id for token_id in token_ids if token_id < self.vocabulary)

    # What a run shows and records

    @property
    def shape(self) -> Shape | None:
        return Shape.of(self.config.to_dict())

    @property
    def is_on_fast_path(self) -> bool:
        return self._builder.is_on_fast_path

    def fingerprint(self) -> str | None:
        return self.files.fingerprint() if self.files else None

    def record(self) -> dict[str, Any]:
        """Return what a resume needs to read the same files, and to train the same tensors."""
        return {
            "commits": self._hub.commits,
            "trained_tokens": self.trained_tokens,
            "trains_towers": self._trains_towers,
            "keeps_towers": self.loader.keeps_towers,
            "balances_experts": self._balances_experts,
        }

    def base_record(self) -> BaseRecord:
        """Return what an adapter that is trained on this model records of it."""
        name = self.settings.path
        folder = Path(name).expanduser()
        inherits_pin = self._adapter is not None and self._adapter.base.name == name and self._adapter.base.is_pinned
        return BaseRecord(
            name=str(folder.absolute()) if folder.is_dir() else name,
            revision=self._hub.commits.get(name),
            is_pinned=bool(self.settings.revision) or inherits_pin,
            fingerprint=self.fingerprint(),
            overrides=self._given_overrides,
            vocabulary=self.vocabulary if self.added_tokens else 0,
        )

    def describe(self) -> str:
        """Return the model's line in the plan."""
        return ", ".join(self._describe_base() + self._describe_lora())

    def _describe_base(self) -> list[str]:
        path = self.settings.path
        size = f" with {self.shape.parameters / 1e6:,.1f}M parameters" if self.shape else ""
        parts = [path or f"a new {self.config.model_type}{size}"]
        if path in self._hub.commits:
            parts.append(f"commit {self._hub.commits[path][:10]}")
        if self._adapter and self._adapter.base.overrides:
            parts.append(f"with {self._given_overrides}")
        if self.added_tokens:
            parts.append(f"resized from {self.added_tokens.start:,} to {self.vocabulary:,} tokens")
        if self.settings.quantize:
            parts.append(self.settings.quantize)
        if self._builder.image_processor:
            parts.append(f"its vision tower {'trains' if self._trains_towers else 'is frozen'}")
        if self._builder.router_loss:
            parts.append(f"a balancing loss of {self._builder.router_loss:g}")
        return parts

    def _describe_lora(self) -> list[str]:
        lora = self.settings.lora
        parts = []
        if self._adapter:
            parts.append(f"LoRA of rank {self._adapter.rank} from {lora.init}")
            if self._adapter.dropout and not lora.dropout:
                parts.append(f"its dropout of {self._adapter.dropout:g} is off")
        elif lora.is_on:
            parts.append(f"LoRA of rank {lora.rank}")
        if lora.dropout:
            parts.append(f"dropout of {lora.dropout:g}")
        if self._builder.trains_embeddings:
            parts.append("the head and embeddings train too")
        elif self.trained_tokens:
            tokens = " ".join(map(str, self.tokenizer.convert_ids_to_tokens(self.trained_tokens[:3])))
            if len(self.trained_tokens) > 3:
                tokens += " ..."
            parts.append(f"the rows of {tokens} train too")
        return parts

    # Reading the files

    def _open_model(self, adapter_base: BaseRecord) -> ModelFiles | None:
        """Open model.path, by default at the commit that the adapter was trained on. A model from scratch has none."""
        path = self.settings.path
        revision = self.settings.revision
        if not path:
            return None
        if revision and Path(path).expanduser().is_dir():
            raise ConfigError(f"model.revision has no effect on a folder, which model.path={path} is. Leave it out.")
        if not revision and adapter_base.name == path and self._resumed is None:
            revision = adapter_base.revision
        return self.open("model.path", path, revision=revision)

    def _keeps_towers(self) -> bool:
        """Return whether to build the whole of a model that also has a class for its text alone, as Qwen3.5 has."""
        if self._resumed is not None:
            return self._resumed.get("keeps_towers", False)
        if self._adapter:
            return not all(name.startswith("model.layers.") for name in self._adapter.layers)
        # An adapter that has seen no image is to load on the class that `AutoModelForCausalLM` gives.
        return not self.settings.lora.is_on

    def _open_image_processor(self) -> ImageProcessor | None:
        """Return None for a model that cannot read images here."""
        if (
            self.files
            and self.config.model_type in FAMILIES
            and self.config.image_token_id in self.tokenizer.added_tokens_decoder
        ):
            return ImageProcessor(self.files, self.config, self.tokenizer, self.settings.image_processor)
        if self.settings.image_processor:
            raise ConfigError(f"model.image_processor has no effect on a {self.config.model_type}. Leave it out.")
        return None

    def _router_loss(self) -> float:
        weight = self.settings.router_loss
        has_experts = bool(self.shape and self.shape.num_experts)
        if weight and not has_experts:
            raise ConfigError("model.router_loss needs a mixture of experts, and this model has none. Leave it out.")
        if weight is None and has_experts and self._balances_experts:
            return getattr(self.config.get_text_config(), "router_aux_loss_coef", None) or 0.0
        return weight or 0.0

    def _check_base(self) -> None:
        """The first rank judges for all, since that may take a download, and nodes differ in what they can reach."""
        adapter = self._adapter
        if not adapter or self._is_base_accepted:
            return
        open_alone = functools.partial(ModelFiles, hub=Hub(self._cache), trust_remote_code=False)
        self._run_on_main_process(lambda: adapter.check_base(self.settings.path, self.fingerprint(), open_alone))
        self._is_base_accepted = True

    def _wanted_vocabulary(self, adapter_base: BaseRecord) -> int:
        """Return how many tokens the embedding must have at least."""
        if self.settings.resize_embeddings and self.files:
            tokenizer_size = max(self.tokenizer.get_vocab().values()) + 1
            return max(tokenizer_size, adapter_base.vocabulary)
        return adapter_base.vocabulary

    @functools.cached_property
    def _new_tokens_in_spare_rows(self) -> set[int]:
        """Some models, such as Qwen's, have more rows than tokens. A new token then needs no new row."""
        if not (self.settings.resize_embeddings and self._tokenizer_name and self.files):
            return set()
        if not self.files.has("tokenizer_config.json"):
            return set()
        known_ids = set(self.files.tokenizer().get_vocab().values())
        return set(self.tokenizer.get_vocab().values()) - known_ids
