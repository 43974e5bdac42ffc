"""Which sync rewards may run in threads."""

import pytest

from trainers.config.targets import load_target
from trainers.rewards.overlap import Survey

JUDGE = """
import functools, itertools, json, os, random, re, signal, subprocess, time, urllib.request
import httpx

client, URL, HEADERS = httpx.Client(verify=False), "http://judge", {{"Accept": "*/*"}}
SCORE = re.compile("[0-9]")
rng, next_number, seen, calls = random.Random(0), itertools.count().__next__, [], 0

class Limiter:
    def wait(self): pass

limiter = Limiter()

def ask(text):
    return client.post(URL, json={{"text": text, "key": os.environ["KEY"]}}).raise_for_status().text

def remember(text, texts=[]):
    texts.append(text)

def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
    return step

step = counter()

async def later(): pass

def f(completions):
    {line}
    return [float(SCORE.search(ask(text))[0]) for text in completions]
"""


def survey(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return Survey(load_target("reward.function", f"{tmp_path}/mine.py:f"))


@pytest.mark.parametrize(
    ("line", "obstacle"),
    [
        ("pass", None),
        ("seen = []; seen.append(json.dumps(completions))", None),
        ("urllib.request.Request(URL, headers=HEADERS)", None),
        ("import requests; print(time.time(), file=open('log', 'a'))", None),
        ("global calls; calls += 1", "sets `calls`"),
        ("step()", "sets `count`"),
        ("f.calls = 1", "sets `f.calls`"),
        ("seen.append(1)", "may change `seen`"),
        ("mine = HEADERS; mine['text'] = completions", "may change `HEADERS`"),
        ("remember(completions)", "may change a default of `remember`"),
        ("client.headers['text'] = completions", "changes `client.headers`"),
        ("rng.random()", "uses `rng`"),
        ("random.random()", "uses `random.random`"),
        ("next_number()", "uses `next_number`"),
        ("limiter.wait()", "uses `limiter`"),
        ("signal.alarm(1)", "uses `signal.alarm`"),
        ("subprocess.run('true')", "uses `subprocess.run`"),
        ("os.system('true')", "uses `os.system`"),
        ("exec(completions[0])", "uses `exec`"),
        ("from math_verify import parse", "uses `math_verify`"),
        ("return later()", "uses the async function `later`"),
        ("open('scratch', 'w')", "may overwrite a file"),
        ("time.sleep(1)", "pauses between its requests"),
        ("try: ask('')\n    except Exception: return None", "handles errors"),
        ("if client.get(URL).status_code != 200: return [0]", "handles errors"),
    ],
)
def test_a_judge_overlaps_only_if_all_that_it_uses_is_safe(line, obstacle, tmp_path):
    found = survey(tmp_path, JUDGE.format(line=line))
    assert found.waits
    assert found.obstacle.startswith(obstacle) if obstacle else found.obstacle is None


def test_a_function_that_only_computes_does_not_wait(tmp_path):
    assert not survey(tmp_path, "import re, time\ndef f(completions): return [time.time()]").waits
