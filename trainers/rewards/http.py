"""reward=http: an OpenRLHF reward server."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException

from trainers.config.errors import brief
from trainers.config.schema import Config
from trainers.rewards import openrlhf
from trainers.rewards.base import Grade, RewardInput, Rows
from trainers.user_code.base import Handler, Overlap, Traits, quoted


class HttpReward(Handler):
    """Posts a prompt's responses once. The `Caller` times that out, and retries after a ConnectionError."""

    traits = Traits(Overlap.THREADS)

    def __init__(self, config: Config, rows: Rows) -> None:
        self._url = str(config.reward.url)
        self._answer_key = config.data.answer_key
        openrlhf.check_labels(rows, self._answer_key)

    def __call__(self, inputs: RewardInput) -> list[Grade]:
        arguments = openrlhf.arguments(inputs, self._answer_key)
        body = {"query": arguments["queries"], "prompts": arguments["prompts"], "labels": arguments["labels"]}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request) as response:
                answer = json.load(response)
        except urllib.error.HTTPError:
            raise  # Its status decides whether it is retried.
        except (OSError, HTTPException, ValueError) as error:
            raise ConnectionError(brief(error)) from None

        count = len(inputs.texts)
        rewards = openrlhf.rewards_in(answer)
        if not isinstance(rewards, list) or len(rewards) != count:
            raise ConnectionError(f"the server answers {quoted(rewards)} to {count} queries")
        return openrlhf.grades(answer, count)
