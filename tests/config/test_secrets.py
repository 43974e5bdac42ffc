"""What we write carries no secret, and is no more readable than its source."""

import http.server
import json
import os
import random
import stat
import string
import threading

import pytest
import yaml

from tests.support import inline, runs, tiny
from trainers.config.secrets import detection, permissions, redaction, scrubbing
from trainers.config.secrets.detection import HIDDEN

# It notes what the worker was given, and quotes that in a warning, in a traceback and in its last error.
ALGORITHM = """
import json, logging, os, traceback
from trainers.algorithms.policy_gradient import PolicyGradient

class Telling(PolicyGradient):
    def __init__(self, context):
        super().__init__(context)
        self.options = context.config.algo.options
        with open(os.environ["WITNESS"], "w") as file:
            json.dump({"options": self.options, "env": dict(os.environ)}, file)
        logging.getLogger("trainers").warning(f"My options are {self.options}")
        try:
            raise ConnectionError(f"No way to {self.options['server']} with {os.environ['DB_PWD']}")
        except ConnectionError:
            traceback.print_exc()

    def close(self):
        super().close()
        code = self.options["server"].rpartition("=")[2]
        url = self.context.config.reward.parts["judge"]["url"]
        raise RuntimeError(f"{url} refuses {self.options['openai_key']} and {code}")
"""
REWARD = """
import os

def flaky(completions, calls=[], **_):
    calls.append(1)
    if len(calls) == 2:
        raise ValueError(f"401 for the key {os.environ['HF_TOKEN']}")
    return [len(text) for text in completions]
"""
HARMLESS = {"prompt_key": "question", "eos_token": "the-end", "max_new_tokens": 4096, "tokenizer": "my/tokenizer"}


class Planted:
    """Made-up secrets in every kind of place, and the settings that hold them."""

    def __init__(self, seed, root, url):
        self._random, self.secrets = random.Random(seed), []
        new = self.new
        self.query = f"?api-key={new()}&sig={new()}&{self._random.choice('xyz')}={new()}"
        self.env = {"WANDB_API_KEY": new(), "GIVEN": new(), "SLURM_EXPORT_ENV": f"ALL,A={new()}"}
        self.variables = {"DB_PWD": new(), "HTTPS_PROXY_2": f"http://me:{new()}@proxy:3128", "SITE_TOKEN": new()}
        self.variables |= {"HF_TOKEN": self.env["GIVEN"], "FOO": self.env["WANDB_API_KEY"]}
        self.variables["COPY"] = self.variables["DB_PWD"]
        self.options = {
            "openai_key": new(),
            "clientSecret": new(),
            "server": f"https://me:{new()}@judge/v1?code={new()}",
            "headers": {"Authorization": f"Bearer {new()}", "X-Custom": new(), "Accept": "text/plain"},
            "judges": [{"auth": {"user": "me", "pass": new()}, "api_keys": [new(), new()]}],
            "argv": ["--api-key", new()],
            "database": f"Server=db;Password={new()};",
            "note": f"my key is hf_{new()}{new()}",
            **HARMLESS,
        }
        self.swept = [new(), new()]
        typed = ("openai_key", "server")
        recipe = {"algo": {"options": {key: value for key, value in self.options.items() if key not in typed}}}
        self.searched = new()
        recipe["hydra"] = {"sweeper": {"params": {"++hw.env.SEARCH_TOKEN": self.searched}}}
        (root / "conf" / "experiment").mkdir(parents=True)
        (root / "conf" / "experiment" / "mine.yaml").write_text("# @package _global_\n" + yaml.safe_dump(recipe))
        (root / "site.yaml").write_text(yaml.safe_dump({"hw": {"env": {"SITE_TOKEN": self.variables["SITE_TOKEN"]}}}))
        (root / "mine.py").write_text(ALGORITHM)
        (root / "judge.py").write_text(REWARD)
        self.env["TRAINERS_SITE"] = str(root / "site.yaml")
        self.words = [
            *(f"--config-dir={root / 'conf'}", "experiment=mine", "hw=cpu", "algo=grpo"),
            f"algo._target_={root / 'mine.py'}:Telling",
            *(f"algo.options.{key}={self.options[key]}" for key in typed),
            *(f"hw.env.{name}={self.variables[name]}" for name in ("DB_PWD", "HTTPS_PROXY_2", "COPY")),
            *("hw.env.HF_TOKEN=${oc.env:GIVEN}", "hw.env.FOO=${oc.env:WANDB_API_KEY}", "hw.env.PLAIN=only-at-home"),
            *("reward=mix", f"reward.parts.judge.url={url}{self.query}"),
            f"reward.parts.flaky.function={root / 'judge.py'}:flaky",
        ]

    def new(self):
        self.secrets.append("".join(self._random.choices(string.ascii_letters + string.digits, k=12)))
        return self.secrets[-1]

    def leaks(self, printed, folder):
        """Each place that has a secret, with the text around it."""
        contents = {"printed": printed.encode()}
        contents |= {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        found = [(name, text, text.find(secret.encode())) for name, text in contents.items() for secret in self.secrets]
        return [(name, text[max(at - 40, 0) : at + 12]) for name, text, at in found if at >= 0]


@pytest.fixture
def server():
    """A reward server on loopback, which notes the paths that it is asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.paths.add(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"rewards": [1.0] * len(request["query"])}).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as started:
        started.paths = set()
        threading.Thread(target=started.serve_forever, daemon=True).start()
        yield started
        started.shutdown()


@pytest.mark.launch
def test_secrets_reach_the_workers_and_nothing_that_is_written_or_printed(
    common, server, tmp_path, monkeypatch, capsys
):
    planted = Planted(0, tmp_path, f"http://127.0.0.1:{server.server_port}/score")
    work, witness = tmp_path / "work", tmp_path / "seen.json"
    work.mkdir()
    words = [*common, *planted.words, "rollout.samples=2", "rollout.max_new_tokens=4", "rollout.dump=true"]
    private = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "a private row", "answer": "1"}] * 3)
    private.chmod(0o600)
    words += [f"data.train={private}", "train.steps=2", "reward.max_failed=1", "logger=[wandb]"]
    swept = f"hw.env.SWEPT_KEY=choice('{planted.swept[0]}','{planted.swept[1]}')"
    search = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "hydra.sweeper.storage=sqlite:///study.db"]
    env = planted.env | {"WITNESS": str(witness), "TMPDIR": str(work), "WANDB_CACHE_DIR": str(work)}
    result = runs.command(*words, *search, swept, "output_dir=all", cwd=work, env=env)
    printed = result.stdout + result.stderr

    assert "RuntimeError: http://127.0.0.1" in printed and "401 for the key" in printed, printed
    seen = json.loads(witness.read_text())
    assert seen["options"] == planted.options and planted.variables.items() <= seen["env"].items()
    assert seen["env"]["SEARCH_TOKEN"] == planted.searched
    assert seen["env"]["SWEPT_KEY"] in planted.swept and server.paths == {f"/score{planted.query}"}

    # What starts no worker runs in this process. The job is queued by a stand-in for sbatch.
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 1\n")
    (tmp_path / "sbatch").chmod(0o755)
    for name, value in (planted.env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(work)
    slurm = ["launcher=slurm", f"slurm.directives.container_image=me:{planted.new()}@registry/image"]
    for more, expected in [
        ([*slurm, "launcher.detach=true", "output_dir=queued"], "Submitted Slurm job 1"),
        ([*slurm, "dry_run=true", "-m", swept], "export FOO='<hidden>'"),
        (["--cfg", "all", "--resolve", "hydra.run.dir=."], "openai_key: <hidden>"),
        (["--info", "config"], "openai_key: <hidden>"),
        (["seed=${oc.env:WANDB_API_KEY}"], "error: seed is not valid"),
        ([f"data.eval=[1,http://me:{planted.new()}@host,2]"], "error: "),
        ([f"train.precision={planted.options['openai_key']}"], "error: train.precision=<hidden>"),
    ]:
        output = inline.command(monkeypatch, capsys, *words, *more)
        assert expected in output
        printed += output

    written = {path.name for path in work.rglob("*")}
    assert {"study.db", "jobs.json", "ranking.csv", "job.json", "job.sbatch", "commands.log", "state.json"} <= written
    leaks = planted.leaks(printed, work)
    assert not leaks, "\n".join(map(str, leaks))

    run = work / "all" / "0"
    config = runs.config(run)
    assert HARMLESS.items() <= config["algo"]["options"].items() and config["hw"]["env"]["PLAIN"] == "only-at-home"
    assert config["reward"]["parts"]["judge"]["url"].startswith("http://127.0.0.1:")
    (uploaded,) = run.glob("wandb/offline-run-*/*.wandb")
    for shared in (uploaded.read_bytes(), (run / "report.html").read_bytes()):
        assert b"only-at-home" not in shared and b"4000000000" in shared  # The second is the profile's.
    quoting = [path for path in run.rglob("*") if path.is_file() and b"a private row" in path.read_bytes()]
    entries = {path.relative_to(run).parts[0] for path in quoting}
    assert {"rollouts", "report.html"} <= entries
    assert [name for name in entries if (run / name).stat().st_mode & 0o077] == []


@pytest.mark.parametrize("seed", range(3))
def test_hiding_can_be_repeated_and_undone(seed, tmp_path, monkeypatch):
    planted = Planted(seed, tmp_path, "")
    monkeypatch.setenv("WANDB_API_KEY", planted.env["WANDB_API_KEY"])
    values = {"algo": {"options": planted.options | {"password": 918273}}, "hw": {"env": planted.variables}}
    shown, secrets = redaction.hide(values)
    assert not any(secret in json.dumps(shown) for secret in [*planted.secrets, "918273"])
    assert redaction.hide(shown) == (shown, []) and redaction.agree(shown, values)
    monkeypatch.setenv(detection.SECRETS_VARIABLE, json.dumps(secrets))
    assert redaction.reveal(json.loads(json.dumps(shown))) == values


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("http://host:80/a?x=1&sig=YQ==", "http://host:80/a?x=<hidden>&sig=<hidden>"),
        ("https://host/a?YmFyZQ==", "https://host/a?<hidden>"),
        ("http://me:p/a@ss@host/a?to=me@home", "http://<hidden>@host/a?to=<hidden>"),
        ("hf://datasets/me/rows@main/part-?.parquet", None),
        ("ubuntu:24.04@sha256:abc", None),
        ("What is 2+2? Think in <hidden> tags, and answer as key: value.", None),
        ("{% set text = show(row, escape_keys=False) %}", None),
    ],
)
def test_a_url_keeps_its_host_and_other_text_stays_whole(value, shown):
    stored = redaction.hide({"algo": {"options": {"note": value}}})[0]["algo"]["options"]["note"]
    assert stored == (shown or value) and redaction.is_marked(stored) == bool(shown)


@pytest.mark.parametrize(
    ("text", "is_hidden"),
    [
        ("See https://example.org/search?q=cats for more.", False),
        ("Bearer of bad news: write to email:john@example.org.", False),
        ('Log in with {"password": "hunter2"} or api_key=YOUR_API_KEY.', False),
        ("{% if tools %}Call /find?a=b{% endif %}", False),
        ("Call https://example.org/search?api-key=Zq81mXw07Lpe.", True),
    ],
)
def test_text_for_the_model_is_hidden_only_if_it_has_a_real_key(text, is_hidden):
    values = {"data": {"system_prompt": text, "chat_template": text, "chat_template_kwargs": {"rules": text}}}
    assert len(redaction.hide(values)[1]) == (3 if is_hidden else 0)


def test_a_column_or_a_token_is_not_taken_for_a_key():
    plain = {"key": "text", "json_keys": ["long_text"], "d_key": 4096, "boi_token": "<|image|>", "other": "text"}
    secret = {"api_key": "hush", "openai_key": "Zq81mXw07Lpe"}
    shown = redaction.hide({"data": {"dataset": plain | secret}})[0]
    assert shown == {"data": {"dataset": plain | dict.fromkeys(secret, HIDDEN)}}


def test_an_ordinary_shell_hides_nothing(monkeypatch):
    shell = {"PGPASSWORD": "postgres", "OPENAI_API_KEY": "EMPTY", "DB_PASS": "test", "KEYBOARD": "us"}
    shell |= {"USER": "ada.l2024", "SMB_PASSWORD": "ada.l2024", "PWD": "/gone/project-7", "MY_SECRET": "project-7"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    values = {"model": {"path": "/home/ada.l2024/postgres-7b"}, "output_dir": "/gone/project-7/test"}
    assert redaction.hide(values) == (values, [])
    message = f"The test split is EMPTY: {values}\n  load(tokenizer, token=token, use_auth_token=None)"
    assert scrubbing.scrub(message) == message
    monkeypatch.setenv("PGPASSWORD", "postgres-7b")
    assert "postgres" not in scrubbing.scrub(message)


def test_a_message_keeps_the_punctuation_after_a_url():
    assert scrubbing.scrub("No answer ('http://host/a?x=1').") == "No answer ('http://host/a?x=<hidden>')."


def test_slurms_signal_is_no_login(monkeypatch, capsys, tmp_path):
    words = ["hw=cpu", "launcher=slurm", "slurm.time=1-0", "dry_run=true", f"output_dir={tmp_path}"]
    assert "#SBATCH --signal=B:USR1@150\n" in inline.command(monkeypatch, capsys, *words)
    assert scrubbing.scrub("--image=B:PW42@10.0.0.1") == "--image=B:<hidden>@10.0.0.1"


def test_a_short_secret_is_hidden_where_it_is_a_whole_value_that_is_not_ours(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "test")
    values = {"algo": {"options": {"login": "test", "note": "latest"}}, "data": {"eval": "test"}}
    assert redaction.hide(values)[1] == [(["algo", "options", "login"], "test")]


def test_what_an_earlier_release_hid_whole_agrees_with_what_is_hidden_in_part():
    assert redaction.agree({"url": HIDDEN}, {"url": f"http://a?token={HIDDEN}"})
    assert not redaction.agree({"url": f"http://b?token={HIDDEN}"}, {"url": f"http://a?token={HIDDEN}"})


@pytest.mark.parametrize(("source_mode", "mode"), [(0o600, 0o700), (0o640, 0o750), (0o644, 0o755), (0o666, 0o755)])
def test_a_folder_of_rows_is_no_more_readable_than_their_file(source_mode, mode, tmp_path):
    source, folder = tmp_path / "rows.jsonl", tmp_path / "rollouts"
    source.touch()
    source.chmod(source_mode)
    folder.mkdir()
    folder.chmod(0o755)
    permissions.restrict(folder, [source])
    assert stat.S_IMODE(folder.stat().st_mode) == mode
