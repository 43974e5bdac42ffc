"""Ordinary sync judges overlap, and functions that share state get the scores that they would get in turn."""

import contextlib
import decimal
import itertools
import json
import os
import random
import sysconfig
import textwrap
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.support.grading import outcomes, reward_input
from trainers.config import python_objects
from trainers.config.reward_mix import parts_of
from trainers.config.schema import Config, RewardConfig
from trainers.config.targets import load_target
from trainers.rewards.process import RewardProcess
from trainers.rewards.scorers import describe
from trainers.user_code import caller
from trainers.user_code.overlap.shared_state import SharedState
from trainers.user_code.overlap.traffic import Traffic

CALLS = 6
NUMBERS = list(range(1, CALLS + 1))


class Server(ThreadingHTTPServer):
    request_queue_size = 2 * CALLS


@pytest.fixture
def server(monkeypatch):
    """It answers `{"score": NUMBER}` to a body of NUMBER, with the status that `behave` returns, or else 200.

    It is also a sandbox with one session: /set stores a number and /get returns it. /execute does either, 0 to get.
    """

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            number = int(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append(number)
            if self.path == "/set" or (self.path == "/execute" and number):
                server.stored = number
            elif self.path in ("/get", "/execute"):
                number = server.stored
            self.send_response(server.behave(number) or 200)
            self.end_headers()
            self.wfile.write(json.dumps({"score": number}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(caller, "FIRST_PAUSE", 0.001)
    with Server(("127.0.0.1", 0), Judge) as server:
        server.seen = []
        server.behave = lambda _: time.sleep(0.02)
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


def test_packages_that_a_clusters_modules_put_on_the_path_are_libraries(server, tmp_path, monkeypatch):
    (tmp_path / "site-packages").symlink_to(sysconfig.get_path("purelib"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=os.pathsep)
    server.behave = answers_only_to(3)
    assert scores(write(tmp_path, LAZY_CLIENT_AND_ALARM)) == NUMBERS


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


@pytest.mark.parametrize("handling", ["return 0", "raise", "f.has_failed = True; return 0"])
def test_a_limit_that_the_overlap_has_used_up_is_waited_out(handling, server, tmp_path):
    wait_for_all = answers_only_to(CALLS)
    arrivals = itertools.count()

    def behave(number):
        arrival = next(arrivals)
        if arrival < CALLS:
            wait_for_all(number)
        return 429 if 0 < arrival < CALLS + 6 else 200

    server.behave = behave
    assert scores(write(tmp_path, FORGIVING.replace("return 0", handling)), retries=1) == NUMBERS


def test_a_score_that_is_made_of_an_error_on_purpose_stands_after_one_repeat(server, tmp_path):
    server.behave = lambda number: 500 if number == 2 else time.sleep(0.05)
    assert scores(write(tmp_path, FORGIVING)) == [1, 0, *NUMBERS[2:]]
    assert sorted(server.seen) == sorted([*NUMBERS, 2])


def test_a_server_that_stays_busy_for_a_single_call_ends_the_overlap(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(caller, "RECOVERY_SECONDS", 0.1)
    server.behave = lambda number: 504 if number == 2 else time.sleep(0.05)
    with caplog.at_level("INFO"):
        assert scores(write(tmp_path, FORGIVING)) == [1, 0, *NUMBERS[2:]]
    assert "busy even for a single call" in caplog.text


@pytest.mark.parametrize(("first", "second"), [("/set", "/get"), ("/execute", "/execute")])
def test_the_steps_of_a_session_are_not_broken_into(first, second, server, tmp_path):
    source = f"""
        def post(path, text):
            return json.load(urllib.request.urlopen(os.environ["URL"] + path, text.encode()))["score"]

        def f(solution_str):
            post("{first}", solution_str)
            return post("{second}", "0")
    """
    assert scores(write(tmp_path, source)) == NUMBERS
    assert server.seen.count(0) == len(server.seen) / 2  # No session was left half done.


def test_only_http_is_taken_to_be_free_of_sessions():
    traffic = Traffic(response_count=2)
    for request in (b"CONNECT judge:443", b"GET /score?text=1", b"GET /score?text=2", b"POST /v1/completions"):
        traffic.on_send(request + b" HTTP/1.1\r\n\r\n")
        traffic.on_receive(b"HTTP/1.1 200 OK")
    assert traffic.obstacle is None
    traffic.on_send(b"SET answer 1\r\n")
    assert "protocol" in traffic.obstacle


def test_a_pool_that_blocks_does_not_hang(server, tmp_path, caplog):
    source = """
        import requests
        session = requests.Session()
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=1, pool_block=True))

        def f(solution_str):
            return session.post(os.environ["URL"], data=solution_str).json()["score"]
    """
    server.behave = lambda _: time.sleep(0.1)
    with caplog.at_level("INFO"):
        assert scores(write(tmp_path, source), timeout_seconds=20) == NUMBERS
    assert "hung" not in caplog.text


def test_a_call_that_waits_in_code_that_is_not_watched_takes_turns(tmp_path):
    helper = "import time\ndef echo(n):\n  global now; now = n; time.sleep(0.1 / n); return now"
    (tmp_path / "helper.py").write_text(helper)
    source = "def f(solution_str): return __import__('helper').echo(int(solution_str))"
    assert scores(write(tmp_path, source)) == NUMBERS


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
        ("__builtins__['input'] = lambda: n", "return input()", NUMBERS, "changes a setting"),
        ("pass", "return random.random()", seeded_draws(), "uses a global random generator"),
    ],
    ids=["global", "counter", "late", "file", "log", "process", "alarm", "builtin", "random"],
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
import abc, collections, dataclasses, decimal, enum, itertools, numpy, requests, tenacity, torch
import folder_without_init.state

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

@functools.lru_cache
def once(make): return make()

@functools.cache
def notes(): return []

class Judge(abc.ABC):
    def __getstate__(self): return {{}}
    def note(self, text): self.text = text

judge, retried = Judge(), tenacity.retry(Judge().note)
calls, seen, step, limiter, client, lock = 0, [], counter(), Limiter(), requests.Session(), threading.Lock()
rng, numbers, local, table = random.Random(0), collections.deque(), threading.local(), numpy.zeros(3)
bound, lazy = functools.partial(remember, texts=[]), None

def f():
    global calls, client, lazy
    {line}
"""


@pytest.mark.parametrize(
    ("line", "is_change"),
    [
        ("mine = list(seen); mine.append((limiter.due, calls, load(), rng, table.sum(), step, bound))", False),
        ("lazy = lazy or requests.Session(); local.session = requests.Session()", False),
        ("lock.acquire(); lock.release(); client.cookies.set('a', 'b'); random.random()", False),
        ("once(requests.Session); once(str); folder_without_init.state.now", False),
        ("once(dict)", True),
        ("notes()", True),
        ("judge.note('text')", True),
        ("retried('text')", True),
        ("folder_without_init.state.now = 1", True),
        ("client = requests.Session()", True),
        ("client.params['text'] = 'text'", True),
        ("decimal.getcontext().prec += 1", True),
        ("torch.set_grad_enabled(False)", True),
        ("tenacity.setting = 'text'", True),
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
def test_what_counts_as_a_change_of_shared_state(line, is_change, tmp_path, monkeypatch):
    monkeypatch.setattr("tenacity.setting", None, raising=False)
    (tmp_path / "folder_without_init").mkdir()
    (tmp_path / "folder_without_init/state.py").write_text("now = 0")
    function = load_target("reward.function", write(tmp_path, STATEFUL.format(line=line)))
    with decimal.localcontext(), torch.enable_grad():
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
