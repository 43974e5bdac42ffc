"""OpenRLHF's form of a reward, which a function or a server can have."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from trainers.config.errors import ConfigError
from trainers.rewards.base import Grade, RewardInput, Rows, grades_of

PARAMETERS = ("queries", "prompts", "labels")
LABEL_COLUMNS = ("label", "labels", "ground_truth")


def check_labels(rows: Rows, answer_key: str) -> None:
    """Refuse labels that would not be sent. Rows with none are fine, as for a reward model behind a server."""
    for origin, columns in rows:
        for name in LABEL_COLUMNS:
            if columns.get(answer_key) is None and columns.get(name) is not None:
                raise ConfigError(
                    f"{origin} has `{name}` and no `{answer_key}`, so the reward would get no label. "
                    f"Set data.answer_key={name}."
                )


def arguments(inputs: RewardInput, answer_key: str) -> dict[str, list[Any]]:
    """Return the arguments of a function. A query is the rendered prompt with every token of a response."""
    count = len(inputs.texts)
    return {
        "queries": [prompt + text for prompt, text in zip(inputs.rendered_prompts, inputs.raw_texts, strict=True)],
        "prompts": inputs.rendered_prompts,
        "labels": [inputs.columns.get(answer_key)] * count,
    }


def grades(answer: Any, count: int) -> list[Grade]:
    """Read an answer's `rewards`, with those of its `extra_logs` that are numbers as their parts."""
    result = grades_of(rewards_in(answer), count)
    logs = answer.get("extra_logs") if isinstance(answer, Mapping) else None
    for name, logged in (logs or {}).items():
        values = _as_list(logged)
        if not isinstance(values, list):
            continue
        if len(values) == 1:  # One number stands for all the queries.
            values = values * count
        if len(values) != count:
            continue
        for grade, value in zip(result, values, strict=True):
            if isinstance(value, Real) and not grade.failure:
                grade.parts[name] = float(value)
    return result


def rewards_in(answer: Any) -> Any:
    """Return the answer's rewards, as a list if they are well formed."""
    if isinstance(answer, Mapping):
        answer = answer.get("rewards", answer)
    return _as_list(answer)


def _as_list(values: Any) -> Any:
    if hasattr(values, "reshape"):  # An array or a tensor.
        return values.reshape(-1).tolist()
    if isinstance(values, tuple):
        return list(values)
    if isinstance(values, Real):
        return [values]
    return values
