"""How a config key is declared.

Everything that is known about a key stands in its one `key(...)` in `schema/`. The help, the reference, the checks,
the reading of the command line and the judging of a resume all derive from that.
"""

import copy
import dataclasses
import enum
import math
import re
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from trainers.config.schema import Config

MISSING = "???"  # OmegaConf's mark of a value that must be given. With it here, --help need not import OmegaConf.

# What an algorithm must have for a key to be read. `AlgoNeeds.includes` defines each.
Need = Literal[
    "language_model",
    "own_module",
    "chat",
    "given_responses",
    "one_answer",
    "token_loss",
    "pairs",
    "labels",
    "implicit_reward",
    "score_head",
    "documents",
    "sampler",
    "reward",
    "group_baseline",
    "critic",
    "reference",
    "teacher",
]
_NEEDS_IN_WORDS: dict[Need, str] = {
    "language_model": "a language model",
    "own_module": "your own module",
    "chat": "rows of prompts or chats",
    "given_responses": "rows with responses",
    "one_answer": "rows with one answer",
    "token_loss": "a language model with a loss for each token",
    "pairs": "rows of pairs",
    "labels": "rows with labels",
    "implicit_reward": "preferences that train a language model",
    "score_head": "a score head",
    "documents": "rows of documents",
    "sampler": "a sampler",
    "reward": "a reward",
    "group_baseline": "a group baseline",
    "critic": "a critic",
    "reference": "a reference model",
    "teacher": "a teacher",
}


@dataclass(frozen=True)
class Rule:
    """The values that a key takes. Null is never put to it."""

    text: str  # completes "It must be ..."
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Condition:
    """What the rest of the config must say for a key to have an effect. Without it, only the default is accepted."""

    text: str  # completes "KEY has no effect without ..."
    is_met: Callable[["Config"], object]
    only_if_typed: bool = False  # A preset, a recipe or a site's file may hold the key regardless.
    waived_by: str | None = None  # To type this other key is to give up the effect on purpose.


@dataclass(frozen=True)
class Notice:
    """A case in which a typed key has no effect, and is allowed. The plan mentions it."""

    text: str  # follows the names of the keys
    applies: Callable[["Config"], object]


class Effect(enum.Flag):
    """What a change of the key means to a resumed run."""

    TRAINING = enum.auto()  # It changes the results from here on.
    PLACEMENT = enum.auto()  # It says where and how fast the run trains, or how it is watched, and changes no result.
    IDENTITY = enum.auto()  # It makes another run. Checkpoints store these keys by name, so none may be renamed.
    LENGTH = enum.auto()  # It says when the run ends.
    MEASURE = enum.auto()  # It changes what a score or a held-out loss measures.
    FORMATTING = enum.auto()  # It changes how a row becomes tokens, and so the measure too.


class Syntax(enum.Enum):
    """How the command line spells a key's value, or the values within a map."""

    HYDRA = enum.auto()  # Hydra's own grammar, which reads `007` as 7 and `1e5` as 100000.0.
    TEXT = enum.auto()  # As it is written. In a sweep, commas separate the values.
    TEXT_WITH_COMMAS = enum.auto()  # Commas belong to the text, and `choice(a,b)` sweeps it.
    VARIABLE = enum.auto()  # Likewise, and `null` is text too.
    TEXT_OR_LIST = enum.auto()  # Text, unless it begins with a bracket.
    TEXT_LIST = enum.auto()  # A list of text, which needs neither quotes nor brackets.
    LAYER_NAMES = enum.auto()  # PEFT's `q_proj,v_proj` or `all-linear`.
    SHARES = enum.auto()  # Megatron's `949,50,1`.


class Names(enum.Enum):
    """What a key's value may name on disk. Each node must have the same, and a resume notices an edit."""

    PATH = enum.auto()  # a file or a folder
    CODE = enum.auto()  # FILE.py:NAME, or a list of those
    SOURCES = enum.auto()  # data, as `blend.py` reads it


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Rule("from 0 to 1", lambda value: 0 <= value <= 1)
PORT = Rule("from 0 to 65535", lambda value: 0 <= value <= 65535)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def has_target_form(text: str) -> bool:
    """Return whether the text has the form of FILE.py:NAME, module:NAME or module.NAME."""
    return bool(re.fullmatch(r".+[:.]\w+", text)) and not text.endswith(".py")


def has_own_class(block: Any) -> bool:
    """Return whether a block's `_target_` is the user's class, which may read any of the block's keys."""
    return not block._target_.startswith(("trainers.", "launchers."))


@dataclass(frozen=True)
class Key:
    """The declaration of a key, or of a block of keys. `key` explains its fields."""

    description: str
    default: Any = None
    valid: Rule | None = None
    at_most: str | None = None
    needs: tuple[Need, ...] | None = None
    requires: tuple[Condition, ...] = ()
    notice: Notice | None = None
    effect: Effect | None = None
    syntax: Syntax = Syntax.HYDRA
    names: Names | None = None
    is_common: bool = False
    is_block: bool = False
    name: str = ""  # with dots; `declarations` fills it in

    @property
    def is_map(self) -> bool:
        """Whether it is an open map, whose entries are the user's to name."""
        return isinstance(self.default, dict)

    def has_effect(self, effect: Effect) -> bool:
        return bool(self.effect and self.effect & effect)

    def describe_range(self) -> str:
        """Return what completes "It must be ...", or nothing if any value of its type will do."""
        limits = [self.valid.text] if self.valid else []
        if self.at_most:
            limits.append(f"at most {self.at_most}")
        return ", and ".join(limits)

    def describe_needs(self) -> str:
        """Return what completes "It needs ...", or nothing if every run reads it."""
        needs = [_NEEDS_IN_WORDS[need] for need in self.needs or ()]
        conditions = [condition.text for condition in self.requires]
        return "; ".join(needs + conditions)

    def value_in(self, config: "Config") -> Any:
        """Return the key's value, which is None within a block that is off."""
        value: Any = config
        for part in self.name.split("."):
            if value is None:
                return None
            value = getattr(value, part)
        return value


def key(
    default: Any,
    description: str,
    *,
    valid: Rule | None = None,
    at_most: str | None = None,
    needs: Need | tuple[Need, ...] | None = None,
    requires: Condition | tuple[Condition, ...] = (),
    notice: Notice | None = None,
    effect: Effect | None = None,
    syntax: Syntax = Syntax.HYDRA,
    names: Names | None = None,
    is_common: bool = False,
) -> Any:
    """Declare a key, as the field of a dataclass.

    Args:
        default: The value where no file in conf/ sets one. A stored config that lacks the key gets it too, so the
            default of a new key must do what earlier releases did.
        description: Whole sentences, for the help and the reference.
        valid: The values that it takes.
        at_most: Another key, whose value it may not exceed.
        needs: What an algorithm must have to read it. By default that of its block; `()` stands for any algorithm.
        requires: What other keys must say for it to have an effect, besides what its block requires.
        notice: A case in which it is typed in vain, and allowed. By default that of its block.
        effect: What a change means to a resume. By default that of its block, or else TRAINING.
        syntax: How the command line spells it.
        names: What it may name on disk.
        is_common: Whether a plain --help lists it.
    """
    declared = Key(
        description,
        default=default,
        valid=valid,
        at_most=at_most,
        needs=(needs,) if isinstance(needs, str) else needs,
        requires=(requires,) if isinstance(requires, Condition) else requires,
        notice=notice,
        effect=effect,
        syntax=syntax,
        names=names,
        is_common=is_common,
    )
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata={"key": declared})
    return dataclasses.field(default=default, metadata={"key": declared})


def block(
    schema: type | None,
    description: str,
    *,
    needs: Need | None = None,
    requires: Condition | None = None,
    notice: Notice | None = None,
    effect: Effect | None = None,
) -> Any:
    """Declare a block of keys, which inherit what is said here. With no `schema`, the block is off by default."""
    declared = Key(
        description,
        needs=(needs,) if needs else None,
        requires=(requires,) if requires else (),
        notice=notice,
        effect=effect,
        is_block=True,
    )
    if schema is None:
        return dataclasses.field(default=None, metadata={"key": declared})
    return dataclasses.field(default_factory=schema, metadata={"key": declared})


_ROOT = Key("The whole config.", needs=(), effect=Effect.TRAINING, is_block=True)


def declarations(schema: Any, parent: Key = _ROOT) -> Iterator[Key]:
    """Yield the blocks and keys within a dataclass, depth first, each with its full name and what it inherits."""
    for field in dataclasses.fields(schema):
        own: Key = field.metadata["key"]
        declared = dataclasses.replace(
            own,
            name=f"{parent.name}.{field.name}" if parent.name else field.name,
            needs=parent.needs if own.needs is None else own.needs,
            requires=own.requires + parent.requires,
            notice=own.notice or parent.notice,
            effect=own.effect or parent.effect,
        )
        yield declared
        if declared.is_block:
            types = typing.get_args(field.type) or (field.type,)  # An optional block is `Schema | None`.
            yield from declarations(types[0], parent=declared)
