"""OpenRLHF's form of a reward, and reward=http: a server that speaks it."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from numbers import Real
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import Config
from trainers.rewards.base import Grade, RewardInput, Rows, grades_of
from trainers.user_code.base import Handler, Overlap, Traits, quoted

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


def request(inputs: RewardInput, answer_key: str) -> dict[str, list[Any]]:
    count = len(inputs.texts)
    return {
        "query": [inputs.rendered + text for text in inputs.raw_texts],
        "prompts": [inputs.rendered] * count,
        "labels": [inputs.columns.get(answer_key)] * count,
    }


def grades(answer: Any, count: int) -> list[Grade]:
    """Read `rewards`, with those of `extra_logs` that are numbers as their parts."""
    found = grades_of(_rewards(answer), count)
    logs = answer.get("extra_logs") if isinstance(answer, Mapping) else None
    for name, logged in (logs or {}).items():
        values = _as_list(logged)
        if not isinstance(values, list):
            continue
        if len(values) == 1:  # One number stands for all the queries.
            values = values * count
        for grade, value in zip(found, values, strict=False):
            if len(values) == count and isinstance(value, Real) and not grade.failure:
                grade.parts[name] = float(value)
    return found


def _rewards(answer: Any) -> Any:
    return _as_list(answer.get("rewards", answer) if isinstance(answer, Mapping) else answer)


def _as_list(values: Any) -> Any:
    if hasattr(values, "reshape"):
        return values.reshape(-1).tolist()
    if isinstance(values, tuple):
        return list(values)
    return [values] if isinstance(values, Real) else values


class HttpReward(Handler):
    traits = Traits(Overlap.THREADS)

    def __init__(self, config: Config, rows: Rows) -> None:
        self._url, self._answer_key = str(config.reward.url), config.data.answer_key
        check_labels(rows, self._answer_key)

    def __call__(self, inputs: RewardInput) -> list[Grade]:
        """The rank times the request out, and makes it again after a ConnectionError or a status that allows it."""
        body = json.dumps(request(inputs, self._answer_key)).encode()
        message = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(message) as response:
                answer = json.load(response)
        except urllib.error.HTTPError:
            raise
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise ConnectionError(brief(error)) from None
        count, rewards = len(inputs.texts), _rewards(answer)
        if not isinstance(rewards, list) or len(rewards) != count:
            raise ConnectionError(f"the server answers {quoted(rewards)} to {count} queries")
        return grades(answer, count)
