"""verl's form of a reward function, which is called for each response."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from trainers.config.errors import ConfigError
from trainers.rewards.base import Grade, RewardInput, Rows

PARAMETERS = ("data_source", "solution_str", "ground_truth", "extra_info")


def check_ground_truth(rows: Rows, answer_key: str) -> None:
    for origin, columns in rows:
        if columns.get(answer_key) is None:
            raise ConfigError(
                f"{origin} has no ground truth in `{answer_key}` or `reward_model.ground_truth`. "
                "Name its column with data.answer_key."
            )


def arguments(inputs: RewardInput, answer_key: str) -> dict[str, Any]:
    (text,) = inputs.texts
    return {
        "data_source": inputs.columns.get("data_source"),
        "solution_str": text,
        "ground_truth": inputs.columns.get(answer_key),
        "extra_info": inputs.columns.get("extra_info") or {},
    }


def grades(returned: Any) -> list[Grade]:
    """Read a number, or a dict with a `score`, whose other numbers become its parts."""
    if not (isinstance(returned, Mapping) and "score" in returned):
        return [Grade.of(returned)]
    parts = {}
    for name, value in returned.items():
        if hasattr(value, "tolist"):  # A scalar of numpy or torch.
            value = value.tolist()
        if name != "score" and isinstance(value, Real):
            parts[name] = float(value)
    return [Grade.of(returned["score"], parts)]
