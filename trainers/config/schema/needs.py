"""What an algorithm needs. Its YAML file declares it, so that a launcher can check and plan a run without torch."""

import copy
from dataclasses import asdict, dataclass
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.keys import Need, Rule, key, one_of


@dataclass
class AlgoNeeds:
    rows: str | None = key(
        None,
        "What a row of the data holds. `custom` rows come from your own dataset, and go to your own module.",
        valid=one_of("prompts", "demonstrations", "pairs", "labels", "documents", "custom"),
    )
    trained: list[str] = key(
        ["actor"],
        "The roles that are trained. The keys of PPO's value function apply if `critic` is among them.",
        valid=Rule("a list that has `actor`", lambda roles: "actor" in roles),
    )
    frozen: list[str] = key(
        [], "The roles that are only read. An algorithm that samples loads its `reference` only for algo.kl_coef."
    )
    sampler: bool = key(False, "The algorithm samples responses from the actor.")
    reward: bool = key(False, "The algorithm has responses scored.")
    group_baseline: bool = key(False, "The algorithm compares the responses to a prompt with one another.")
    score_head: bool = key(False, "The actor gives a score in place of log-probs.")

    @property
    def has_preferences(self) -> bool:
        """Whether its rows say which responses are good, in pairs or by labels."""
        return self.rows in ("pairs", "labels")

    def includes(self, need: Need) -> bool:
        """Return whether the algorithm has what a key's `needs` names."""
        answers: dict[Need, bool] = {
            "language_model": self.rows != "custom",
            "own_module": self.rows == "custom",
            "chat": self.rows in ("prompts", "demonstrations") or self.has_preferences,
            "given_responses": self.rows == "demonstrations" or self.has_preferences,
            "one_answer": self.rows in ("prompts", "demonstrations", "labels"),
            "token_loss": self.rows != "custom" and not self.has_preferences,
            "pairs": self.rows == "pairs",
            "labels": self.rows == "labels",
            "implicit_reward": self.has_preferences and not self.score_head,
            "score_head": self.score_head,
            "documents": self.rows == "documents",
            "sampler": self.sampler,
            "reward": self.reward,
            "group_baseline": self.group_baseline,
            "critic": "critic" in self.trained,
            "reference": "reference" in self.frozen,
            "teacher": "teacher" in self.frozen,
        }
        return answers[need]


# `algo.kind` is a shorthand for one of these. Release 0.1.0 had nothing else, in users' files and in what it stored.
KINDS = {
    "custom": AlgoNeeds("custom"),
    "group": AlgoNeeds("prompts", frozen=["reference"], sampler=True, reward=True, group_baseline=True),
    "ppo": AlgoNeeds("prompts", trained=["actor", "critic"], frozen=["reference"], sampler=True, reward=True),
    "pretrain": AlgoNeeds("documents"),
    "sft": AlgoNeeds("demonstrations"),
}


def expand_kind(kind: str | None, needs: AlgoNeeds) -> AlgoNeeds:
    """Return the needs that `algo.kind` stands for, or without a kind, the declared ones."""
    return copy.deepcopy(KINDS[kind]) if kind in KINDS else needs


def refuse_kind_with_own_needs(kind: str | None, needs: AlgoNeeds) -> None:
    """Raise ConfigError if the kind would replace needs that a user has written.

    Those that a file has only inherited from a built-in algorithm yield to its kind.
    """
    if kind in KINDS and needs not in (AlgoNeeds(), *KINDS.values()):
        raise ConfigError(f"algo.kind={kind} is a shorthand for other algo.needs than these. Set algo.kind=null.")


def kind_of(needs: AlgoNeeds) -> str | None:
    """Return the shorthand for these needs, if they have one."""
    return next((kind for kind, expanded in KINDS.items() if expanded == needs), None)


def with_needs(settings: dict[str, Any]) -> dict[str, Any]:
    """Return stored values by dotted keys, with algo.needs where an earlier release has stored only algo.kind."""
    kind = settings.get("algo.kind")
    if kind not in KINDS:
        return settings
    return settings | {f"algo.needs.{name}": value for name, value in asdict(KINDS[kind]).items()}
