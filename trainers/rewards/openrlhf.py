"""OpenRLHF's form of a reward, and reward=http: a server that speaks it."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from trainers.config.errors import brief
from trainers.config.schema import Config
from trainers.rewards.base import Attempts, Score

TRIES = 5
UNREACHABLE = f"the server failed {TRIES} times"
FIRST_PAUSE = 0.25  # seconds; each is twice the one before


def request(attempts: Attempts, answer_key: str) -> dict[str, list[Any]]:
    count = len(attempts.texts)
    return {
        "query": [attempts.rendered + text for text in attempts.raw_texts],
        "prompts": [attempts.rendered] * count,
        "labels": [attempts.columns.get(answer_key)] * count,
    }


def scores(answer: Any) -> Any:
    """`rewards`, with those of `extra_logs` that are numbers as their parts."""
    rewards, logs = (answer["rewards"], answer.get("extra_logs") or {}) if isinstance(answer, Mapping) else (answer, {})
    rewards, logs = _plain(rewards), {name: _plain(values) for name, values in logs.items()}
    if not isinstance(rewards, list):
        return rewards

    def parts(index: int) -> dict[str, float]:
        own = {k: v[index] if isinstance(v, list) and len(v) == len(rewards) else v for k, v in logs.items()}
        return {name: float(value) for name, value in own.items() if isinstance(value, Real)}

    return [Score.of(float(one), parts(index)) if isinstance(one, Real) else one for index, one in enumerate(rewards)]


def _plain(values: Any) -> Any:
    return values.reshape(-1).tolist() if hasattr(values, "reshape") else values


class HttpReward:
    def __init__(self, config: Config) -> None:
        self._url, self._timeout = str(config.reward.url), config.reward.timeout_seconds
        self._answer_key = config.data.answer_key

    def check(self, rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """The server alone knows what it needs."""

    def __call__(self, attempts: Attempts) -> Any:
        body = json.dumps(request(attempts, self._answer_key)).encode()
        message = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        for attempt in range(TRIES):
            time.sleep(attempt and FIRST_PAUSE * 2 ** (attempt - 1))
            try:
                with urllib.request.urlopen(message, timeout=self._timeout) as response:
                    found = scores(json.load(response))
                if isinstance(found, list) and len(found) == len(attempts.texts):
                    return found
                problem = f"it answers {found!r:.60} to {len(attempts.texts)} queries"
            except (OSError, http.client.HTTPException, ValueError, KeyError) as error:
                problem = brief(error)
        raise ConnectionError(f"{UNREACHABLE}; last, {problem}")
