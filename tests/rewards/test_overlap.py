"""Ordinary sync judges overlap, and functions that share state get the scores that they would get in turn."""

import contextlib
import itertools
import json
import random
import textwrap
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.grading import outcomes, reward_input
from trainers.config import python_objects
from trainers.config.reward_mix import parts_of
from trainers.config.schema import Config, RewardConfig
from trainers.config.targets import load_target
from trainers.rewards.process import RewardProcess
from trainers.rewards.scorers import describe
from trainers.user_code import caller
from trainers.user_code.overlap.shared_state import SharedState

CALLS = 6
NUMBERS = list(range(1, CALLS + 1))


class Server(ThreadingHTTPServer):
    request_queue_size = 2 * CALLS


@pytest.fixture
def server(monkeypatch):
    """It answers `{"score": NUMBER}` to a body of NUMBER, with the status that `behave` returns, or else 200."""

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            number = int(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append(number)
            self.send_response(server.behave(number) or 200)
            self.end_headers()
            self.wfile.write(json.dumps({"score": number}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(caller, "FIRST_PAUSE", 0.001)
    with Server(("127.0.0.1", 0), Judge) as server:
        server.seen = []
        monkeypatch.setenv("URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def answers_only_to(count):
    """Return a behaviour that holds requests until that many are in flight."""
    barrier = threading.Barrier(count)

    def behave(_):
        barrier.wait(timeout=20)

    return behave


def write(tmp_path, source):
    header = "import contextlib, functools, io, json, os, random, re, signal, threading, time, urllib.request\n"
    (tmp_path / "mine.py").write_text(header + textwrap.dedent(source).replace("SCRATCH", repr(f"{tmp_path}/scratch")))
    return f"{tmp_path}/mine.py:f"


def scores(target, **keys):
    """Score the responses "1", "2" and so on, with a function in verl's form."""
    config = Config(reward=RewardConfig("python", target, **keys))
    with contextlib.closing(RewardProcess(config, [("row 1", {})])) as reward:
        return outcomes(reward.submit(reward_input([str(number) for number in NUMBERS], {})))


FORGIVING = """
    def ask(text):
        with urllib.request.urlopen(os.environ["URL"], text.encode(), timeout=30) as response:
            return json.load(response)["score"]

    def f(solution_str):
        try:
            return ask(solution_str)
        except Exception:
            return 0
"""
RETRYING = """
    import logging, requests
    session, log, SCORE = requests.Session(), logging.getLogger("judge"), re.compile(r"\\d+")

    def f(solution_str):
        for attempt in range(3):
            response = session.post(os.environ["URL"], data=solution_str)
            if response.ok:
                with open(SCRATCH, "a") as file:
                    print(response.text, file=file)
                return int(SCORE.search(response.text)[0])
            log.debug("refused")
            time.sleep(random.random() / 100)
        return 0
"""
LAZY_CLIENT_AND_ALARM = """
    import httpx

    class Judge:
        client = None

        def __call__(self, solution_str):
            if self.client is None:
                self.client = httpx.Client(verify=False, timeout=30, limits=httpx.Limits(max_connections=3))
            score = self.client.post(os.environ["URL"], content=solution_str).json()["score"]
            signal.signal(signal.SIGALRM, signal.SIG_IGN)  # As math-verify does, which only the main thread may.
            signal.alarm(5)
            signal.alarm(0)
            return score

    f = Judge()
"""


@pytest.mark.parametrize(
    ("source", "together"), [(FORGIVING, CALLS), (LAZY_CLIENT_AND_ALARM, 3)], ids=["urllib", "httpx"]
)
def test_an_ordinary_judge_overlaps_from_its_first_call(source, together, server, tmp_path):
    server.behave = answers_only_to(together)
    assert scores(write(tmp_path, source)) == NUMBERS
    assert sorted(server.seen) == NUMBERS


def test_a_judge_that_retries_by_itself_overlaps_and_is_not_repeated(server, tmp_path):
    wait_for_all = answers_only_to(CALLS)
    server.behave = lambda number: 503 if server.seen.count(number) == 1 else wait_for_all(number)
    assert scores(write(tmp_path, RETRYING)) == NUMBERS
    assert len(server.seen) == 2 * CALLS


@pytest.mark.parametrize("retries", [0, 2])
def test_a_refusal_that_the_overlap_has_caused_never_becomes_a_score(retries, server, tmp_path):
    wait_for_all = answers_only_to(CALLS)
    arrivals = itertools.count()

    def behave(number):
        if next(arrivals) < CALLS:
            wait_for_all(number)
            return 429 if number > 1 else 200

    server.behave = behave
    assert scores(write(tmp_path, FORGIVING), retries=retries) == NUMBERS
    assert server.seen[CALLS:] == NUMBERS[1:]


def test_a_function_from_a_notebook_overlaps_and_is_watched(server, monkeypatch):
    notebook = {"__name__": "__main__"}
    cell = "import json, os, time, urllib.request\n" + textwrap.dedent(FORGIVING)
    cell += "seen = []\ndef count(solution_str):\n  n = len(seen); time.sleep(0.02); seen.append(n); return n + 1"
    exec(compile(cell, "<cell>", "exec"), notebook)
    objects = python_objects.pack({"<python-1a>:f": notebook["f"], "<python-2b>:count": notebook["count"]})
    server.behave = answers_only_to(CALLS)
    with python_objects.offered(objects) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert scores("<python-1a>:f") == scores("<python-2b>:count") == NUMBERS
    assert describe(RewardConfig("python", "<python-1a>:f")) == "f"


def seeded_draws():
    generator = random.Random(7)
    return [generator.random() for _ in NUMBERS]


@pytest.mark.parametrize(
    ("before", "after", "expected", "obstacle"),
    [
        ("state['now'] = n", "return state.pop('now')", NUMBERS, "changes a variable"),
        ("old = len(state)", "state[n] = 1; return old + 1", NUMBERS, "changes a variable"),
        ("if n > 3: state['now'] = n", "return state.get('now', n)", NUMBERS, "changes a variable"),
        ("open(SCRATCH, 'w').write(str(n))", "return int(open(SCRATCH).read())", NUMBERS, "writes the file"),
        ("open(SCRATCH, 'a').write(str(n))", "return int(open(SCRATCH).read()[-1])", NUMBERS, "appends to"),
        ("os.system(f'echo {n} > ' + SCRATCH)", "return int(open(SCRATCH).read())", NUMBERS, "starts a process"),
        ("signal.alarm(100 * n)", "return round(signal.alarm(0) / 100)", NUMBERS, "waits while an alarm"),
        ("pass", "return random.random()", seeded_draws(), "uses a global random generator"),
    ],
    ids=["global", "counter", "late", "file", "log", "process", "alarm", "random"],
)
def test_a_function_that_shares_state_scores_as_in_turn(before, after, expected, obstacle, tmp_path, caplog):
    """Later calls wait for less, so overlapping calls would end in the reverse order."""
    source = f"""
        state = {{}}
        random.seed(7)

        def f(solution_str):
            n = int(solution_str)
            {before}
            time.sleep(0.1 / n)
            {after}
    """
    with caplog.at_level("INFO"):
        assert scores(write(tmp_path, source)) == expected
    assert caplog.text.count("take turns") == 1
    assert f"since it {obstacle}" in caplog.text and "set reward.thread_safe=true" in caplog.text


def test_calls_that_wait_for_each_others_hidden_lock_take_turns_after_a_timeout(tmp_path):
    source = """
        import sys
        sys.hidden_lock = threading.Lock()  # As within a library.

        def f(solution_str):
            with sys.hidden_lock:
                time.sleep(0.1)
            return int(solution_str)
    """
    assert scores(write(tmp_path, source), timeout_seconds=1) == NUMBERS


def test_a_function_that_is_declared_thread_safe_runs_in_threads(tmp_path):
    source = f"""
        barrier = threading.Barrier({CALLS})

        def f(solution_str):
            barrier.wait(timeout=20)
            return int(solution_str)
    """
    assert scores(write(tmp_path, source), thread_safe=True) == NUMBERS


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_function_that_is_declared_unsafe_never_overlaps(keyword, server, tmp_path):
    def behave(number):
        time.sleep(0.02)
        return 200 if server.seen[-1] == number else 400

    server.behave = behave
    source = FORGIVING.replace("def f", f"{keyword} f")
    if keyword == "async def":
        source = "\n    import asyncio" + source.replace(
            "ask(solution_str)", "await asyncio.to_thread(ask, solution_str)"
        )
    assert scores(write(tmp_path, source), thread_safe=False) == NUMBERS


STATEFUL = """
import collections, dataclasses, enum, itertools, numpy, requests

class Verdict(enum.Enum):
    GOOD = 1

@dataclasses.dataclass
class Limiter:
    last: float = 0.0
    shared = []

    @functools.lru_cache
    def wait(self): pass

    @property
    def due(self): return self.last + 1

    @staticmethod
    def note(): seen.append(1)

def remember(text, texts=[]):
    texts.append(text)

def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
    return step

@functools.cache
def load(): return Verdict(1)

calls, seen, step, limiter, client, lock = 0, [], counter(), Limiter(), requests.Session(), threading.Lock()
rng, numbers, local, table = random.Random(0), collections.deque(), threading.local(), numpy.zeros(3)
bound, lazy = functools.partial(remember, texts=[]), None

def f():
    global calls, lazy
    {line}
"""


@pytest.mark.parametrize(
    ("line", "is_change"),
    [
        ("mine = list(seen); mine.append((limiter.due, calls, load(), rng, table.sum(), step, bound))", False),
        ("lazy = lazy or requests.Session(); local.session = requests.Session()", False),
        ("lock.acquire(); lock.release(); client.cookies.set('a', 'b'); random.random()", False),
        ("calls += 1", True),
        ("step()", True),
        ("f.calls = 1", True),
        ("remember('text')", True),
        ("bound('text')", True),
        ("limiter.last = 1.0", True),
        ("limiter.shared.append(1)", True),
        ("limiter.note()", True),
        ("numbers.append(1)", True),
        ("table[1] = 1", True),
        ("local.text = 'text'", True),
        ("lock.acquire()", True),
        ("lazy = requests.Response()", True),
        ("client.headers['text'] = 'text'", True),
        ("rng.random()", True),
        ("numpy.random.rand()", True),
    ],
)
def test_what_counts_as_a_change_of_shared_state(line, is_change, tmp_path):
    function = load_target("reward.function", write(tmp_path, STATEFUL.format(line=line)))
    state = SharedState(function)
    assert state.obstacle() is None
    function()
    assert bool(state.obstacle()) == is_change


@pytest.mark.parametrize(
    ("value", "obstacle"), [("(n for n in [1])", "uses a generator"), ("bytes(2**21)", "uses more data")]
)
def test_state_that_cannot_be_watched_is_an_obstacle(value, obstacle, tmp_path):
    function = load_target("reward.function", write(tmp_path, f"value = {value}\ndef f(): return value"))
    assert SharedState(function).obstacle().startswith(obstacle)


def test_a_part_of_a_mix_inherits_the_declaration_or_makes_its_own():
    parts = {"first": {"function": "a.py:f"}, "second": {"function": "b.py:f", "thread_safe": False}}
    first, second = parts_of(RewardConfig("mix", thread_safe=True, parts=parts)).values()
    assert first.thread_safe is True and second.thread_safe is False
