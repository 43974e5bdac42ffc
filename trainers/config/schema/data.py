"""The `data` block."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainers.config.blend import weighted_names
from trainers.config.files import files_of
from trainers.config.keys import NOT_NEGATIVE, POSITIVE, Condition, Effect, Names, Rule, Syntax, key, one_of

if TYPE_CHECKING:
    from trainers.config.schema import Config


def _may_be_from_hub(config: "Config") -> bool:
    data = config.data
    if data.source != "file":
        return data.source == "hub"
    sources = weighted_names(data, "train") + weighted_names(data, "eval")
    return not all(files_of(name) for _, name in sources)


def _are_shares(shares: list[float]) -> bool:
    return len(shares) in (2, 3) and min(shares) >= 0 and shares[0] > 0


@dataclass
class DataConfig:
    source: str = key(
        "custom",
        "`data=` sets this kind of data.",
        valid=one_of("arithmetic", "hub", "file", "megatron", "custom"),
        effect=Effect.IDENTITY,
    )
    repo: str | None = key(
        None,
        "The id of a hub data set.",
        requires=Condition("data=gsm8k", lambda config: config.data.source == "hub"),
        effect=Effect.IDENTITY,
        names=Names.PATH,
    )
    subset: str | None = key(
        None,
        "The subset of a hub data set.",
        requires=Condition("data from the hub", _may_be_from_hub),
        effect=Effect.IDENTITY,
    )
    train: Any = key(
        "",
        "The rows to train on. Give a file, folder, glob, hub id, split or Megatron prefix, or [weight,name,...].",
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT_OR_LIST,
        names=Names.SOURCES,
        is_common=True,
    )
    eval: Any = key(
        None,
        "The held-out rows. Give them like data.train. With data.split, they are by default its second share, `split`.",
        effect=Effect.MEASURE,
        syntax=Syntax.TEXT_OR_LIST,
        names=Names.SOURCES,
        is_common=True,
    )
    split: list[float] | None = key(
        None,
        "The shares of each source to train on, to hold out and to leave unused.",
        valid=Rule("two or three shares, such as [80,20]", _are_shares),
        effect=Effect.IDENTITY,
        syntax=Syntax.SHARES,
        is_common=True,
    )
    shuffle: bool = key(True, "Shuffle the rows anew in each epoch, by the seed.", needs=(), effect=Effect.IDENTITY)
    max_length: int | None = key(
        None,
        "Rows with responses are cut to this many tokens, and RL refuses longer prompts. In pretraining it is the "
        "length of a sequence, by default the model's context up to 4,096.",
        valid=POSITIVE,
        effect=Effect.MEASURE,
    )
    fetch_images: bool = key(
        False, "Download the images that rows give as URLs, once, when the rows are tokenized.", needs="chat"
    )
    drop_overlong: bool = key(
        False,
        "Leave out and count the prompts that exceed data.max_length, or leave no room for rollout.max_new_tokens in "
        "the model's context. Otherwise they are refused.",
        needs="sampler",
        effect=Effect.MEASURE,
    )
    mask_documents: bool = key(
        False,
        "Documents do not attend to each other, and a document's first token is not predicted.",
        needs="documents",
        effect=Effect.FORMATTING,
    )
    workers: int | None = key(
        None,
        "This many processes tokenize, by default one for each free core. Your own dataset is loaded by this many for "
        "each rank.",
        valid=NOT_NEGATIVE,
        needs=(),
        effect=Effect.PLACEMENT,
    )
    prompt_key: str | None = key(
        None,
        "The column with the prompt. By default it is `prompt` or `question`.",
        requires=Condition("data that has columns", lambda config: config.data.source != "megatron"),
        effect=Effect.MEASURE,
        is_common=True,
    )
    answer_key: str = key(
        "answer", "The column with the right answer.", needs="one_answer", effect=Effect.MEASURE, is_common=True
    )
    system_prompt: str | None = key(
        None,
        "Rows that have no system prompt of their own get this one.",
        needs="chat",
        effect=Effect.IDENTITY | Effect.FORMATTING,
        syntax=Syntax.TEXT,
    )
    chat_template: str | None = key(
        None,
        "Jinja text, or a file of it, replaces the tokenizer's template. `none` sends text as it is, and "
        "`chatml_tools` is a small template that has tools.",
        needs="chat",
        effect=Effect.FORMATTING,
        names=Names.PATH,
    )
    chat_template_kwargs: dict[str, Any] = key(
        {}, "The template gets these further variables.", needs="chat", effect=Effect.FORMATTING
    )
    drop_thinking: bool = key(
        False,
        "Train on the assistant's answers without their thinking.",
        needs="given_responses",
        effect=Effect.FORMATTING,
    )
    dataset: dict[str, Any] = key(
        {}, "Your own Dataset, as `_target_` and its arguments.", needs="own_module", effect=Effect.IDENTITY
    )
    eval_dataset: dict[str, Any] = key(
        {}, "Your own held-out Dataset, given likewise.", needs="own_module", effect=Effect.MEASURE
    )
    collator: dict[str, Any] = key(
        {}, "This makes a batch of your rows. By default it is torch's.", needs="own_module", effect=Effect.MEASURE
    )

    def key_of(self, split: str) -> str:
        """Return the key that names the split `train` or `eval`, for messages."""
        return f"data.{split}"

    @property
    def evaluates_on_train(self) -> bool:
        """Whether one source was named for both, as in a check that a model can overfit. Nothing is held out then."""
        return bool(self.eval) and self.eval == self.train
