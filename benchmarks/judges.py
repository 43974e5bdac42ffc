"""The time to score one step with a slow judge: `python -m benchmarks.judges`. No model is needed."""

import asyncio
import contextlib
import json
import os
import re
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from trainers.config.schema import Config, RewardConfig
from trainers.rewards.base import RewardInput
from trainers.rewards.process import RewardProcess

PROMPTS = 32
SAMPLES = 8
STEPS = 3
CALL_SECONDS = 0.3


async def async_trl(completions: list[str]) -> list[float]:
    await asyncio.sleep(CALL_SECONDS)
    return [1.0] * len(completions)


async def async_verl(solution_str: str) -> float:
    await asyncio.sleep(CALL_SECONDS)
    return 1.0


def sync_trl(completions: list[str]) -> list[float]:
    time.sleep(CALL_SECONDS)
    return [1.0] * len(completions)


def sync_verl(solution_str: str) -> float:
    time.sleep(CALL_SECONDS)
    return 1.0


def ask(text: str) -> str:
    body = json.dumps({"query": [text]}).encode()
    with urllib.request.urlopen(os.environ["JUDGE_URL"], body, timeout=30) as response:
        return response.read().decode()


def ordinary(solution_str: str) -> float:
    """A judge as people write them, with a helper, retries and parsing."""
    for attempt in range(3):
        try:
            return float(re.findall(r"[\d.]+", ask(solution_str))[0])
        except OSError:
            time.sleep(2**attempt)
    return 0.0


class Judge(BaseHTTPRequestHandler):
    """Answers as a reward server does, after CALL_SECONDS."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"rewards": sync_trl(request["query"])}).encode())

    def log_message(self, *_: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = PROMPTS * SAMPLES


def step_seconds(reward: RewardProcess) -> float:
    """Return the time to score all groups of one step."""
    texts = ["4"] * SAMPLES
    inputs = RewardInput("2+2?", texts, [[4]] * SAMPLES, {}, "2+2?", texts, [[text] for text in texts])
    start = time.perf_counter()
    pending = [reward.submit(inputs) for _ in range(PROMPTS)]
    scores = [grade.score for finish in pending for grade in finish(lambda: None)]
    assert scores == [1.0] * PROMPTS * SAMPLES
    return time.perf_counter() - start


def main() -> None:
    print(f"Seconds for each of {STEPS} steps, at {PROMPTS} prompts of {SAMPLES} and {CALL_SECONDS} s a call")
    with Server(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        os.environ["JUDGE_URL"] = url
        names = ("async_trl", "async_verl", "sync_trl", "sync_verl", "ordinary")
        rewards = {name: RewardConfig("python", function=f"{__file__}:{name}") for name in names}
        rewards["server"] = RewardConfig("http", url=url)
        for name, settings in rewards.items():
            with contextlib.closing(RewardProcess(Config(reward=settings), [])) as reward:
                print(f"{name:<12}", *(f"{step_seconds(reward):6.2f}" for _ in range(STEPS)))
        server.shutdown()


if __name__ == "__main__":
    main()
