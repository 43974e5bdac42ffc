"""The `model` block."""

from dataclasses import dataclass
from typing import Any

from trainers.config.keys import (
    NOT_NEGATIVE,
    POSITIVE,
    Condition,
    Effect,
    Names,
    Rule,
    Syntax,
    block,
    has_own_class,
    key,
    one_of,
)

_LORA = Condition("a model.lora.rank above 0", lambda config: config.model.lora.is_on)
_PRETRAINED = Condition("model.path", lambda config: config.model.path)
# A preset's shape yields to a path.
_FROM_SCRATCH = Condition(
    "model.path='', which starts from scratch", lambda config: not config.model.path, only_if_typed=True
)
_SHARDED_WEIGHTS = Condition(
    "engine=zero3 or mesh", lambda config: config.engine.shards_weights or has_own_class(config.engine)
)


@dataclass
class LoraConfig:
    rank: int = key(
        0, "The rank of a LoRA adapter. 0 is off.", valid=NOT_NEGATIVE, effect=Effect.IDENTITY, is_common=True
    )
    alpha: float | None = key(
        None,
        "The adapter is scaled by this over the rank. By default it is twice the rank.",
        valid=POSITIVE,
        requires=_LORA,
        effect=Effect.IDENTITY,
    )
    dropout: float = key(
        0.0,
        "In an update, this share of the adapter's inputs is dropped.",
        valid=Rule("at least 0 and below 1", lambda rate: 0 <= rate < 1),
        requires=_LORA,
    )
    targets: list[str] | None = key(
        None,
        "Layers whose names end in these are adapted. By default all linear layers but the head and routers are.",
        valid=Rule("a list of names, or null for all linear layers", bool),
        requires=_LORA,
        effect=Effect.IDENTITY,
        syntax=Syntax.LAYER_NAMES,
    )
    init: str | None = key(
        None,
        "Continue from this adapter: a PEFT folder, a hub id or a safetensors file.",
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT,
        names=Names.PATH,
    )
    trust_base: bool = key(
        False,
        "Accept that adapter although it was trained on another base.",
        requires=Condition("model.lora.init", lambda config: config.model.lora.init),
    )
    train_embeddings: bool = key(
        False, "Also train the whole head and embeddings.", requires=_LORA, effect=Effect.IDENTITY
    )
    merge: bool = key(False, "Also export the merged model.", requires=_LORA)

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.init)


@dataclass
class ModelConfig:
    path: str = key(
        "",
        "The model's hub id or folder.",
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT,
        names=Names.PATH,
        is_common=True,
    )
    revision: str | None = key(
        None,
        "A branch, tag or commit of that hub id. By default it is the newest when the run begins.",
        requires=_PRETRAINED,
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT,
    )
    shape: dict[str, Any] = key(
        {},
        "With no path, a model with this config is trained from scratch.",
        requires=_FROM_SCRATCH,
        effect=Effect.IDENTITY,
    )
    tokenizer: str | None = key(
        None,
        "The tokenizer's hub id, folder or tokenizer.model. By default it is the adapter's or the model's.",
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT,
        names=Names.PATH,
    )
    config: dict[str, Any] = key({}, "These override the model's config.json.", effect=Effect.IDENTITY)
    resize_embeddings: bool = key(
        False,
        "Add rows for the tokenizer's tokens that the model lacks. Each starts as the mean of the others.",
        requires=_PRETRAINED,
        effect=Effect.IDENTITY,
    )
    router_loss: float | None = key(
        None,
        "The weight of a mixture of experts' balancing loss. By default it is the config's router_aux_loss_coef.",
        valid=NOT_NEGATIVE,
        needs="language_model",
    )
    freeze_vision: bool = key(
        True,
        "Leave the vision tower and its projector as they are.",
        requires=_PRETRAINED,
        needs="chat",
        effect=Effect.IDENTITY,
    )
    image_processor: dict[str, Any] = key(
        {},
        "These override the settings of the model's image processor, such as its `size`.",
        requires=_PRETRAINED,
        needs="chat",
        effect=Effect.FORMATTING,
    )
    trust_remote_code: bool = key(False, "Run the code that a model's repository brings.")
    gradient_checkpointing: bool = key(
        False, "Compute each layer again in the backward pass, to save memory.", effect=Effect.PLACEMENT
    )
    lora: LoraConfig = block(LoraConfig, "A low-rank adapter, which is trained in place of the model's weights.")
    quantize: str | None = key(
        None, "Under LoRA, keep the frozen weights in this format.", valid=one_of("nf4"), effect=Effect.IDENTITY
    )
    module: dict[str, Any] = key(
        {}, "Your own nn.Module, as `_target_` and its arguments.", needs="own_module", effect=Effect.IDENTITY
    )
    weights: str | None = key(
        None,
        "That module's state dict, as safetensors. It is read a tensor at a time.",
        needs="own_module",
        effect=Effect.IDENTITY,
        names=Names.PATH,
    )
    blocks: list[str] = key(
        [],
        "A sharded engine gathers the submodules of these classes one at a time.",
        needs="own_module",
        requires=_SHARDED_WEIGHTS,
    )
