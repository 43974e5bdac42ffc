"""The manual's commands."""

import re
import shlex
import shutil

import pytest
from transformers import AutoModelForCausalLM

from docs import reference
from tests.support import inline, reopened, runs, tiny


def commands(page):
    text = page.read_text().replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^python -m trainers (.*)", text, re.MULTILINE)]


PAGES = [runs.ROOT / "README.md", *sorted((runs.ROOT / "docs").glob("*.md"))]
ALL = list(dict.fromkeys(tuple(words) for page in PAGES for words in commands(page) if words[:1] != ["[preview"]))
VERBS = ("resume", "evaluate", "export", "report")
ON_A_RUN = [words for words in ALL if len(words) > 1 and words[0] in VERBS and "=" not in words[1]]
WITH_FLAGS = [words for words in ALL if any(word.startswith("-") for word in words)]
SINGLE_RUNS = [words for words in ALL if words not in WITH_FLAGS + ON_A_RUN]


def code(page):
    return re.findall(r"```python\n(.*?)```", (runs.ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("words", SINGLE_RUNS, ids=" ".join)
def test_each_command_is_valid(words):
    assert runs.previewed(*words)


@pytest.mark.launch
@pytest.mark.parametrize("words", WITH_FLAGS, ids=" ".join)
def test_each_command_with_flags_has_a_dry_run(words, tmp_path):
    result = runs.command(*words, "dry_run=true", f"output_dir={tmp_path}/run", cwd=runs.ROOT)
    assert result.returncode == 0 and ("-m trainers.worker" in result.stdout or "--help" in words), result.stderr


def test_the_commands_on_a_run(small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = [runs.HELD_OUT, "algo=grpo", "train.steps=16", "algo.max_cut_steps=0", "checkpoint.keep=9"]
    runs.here("outputs/mine", *small, *words, "rollout.max_new_tokens=2")
    for words in ON_A_RUN:
        shutil.rmtree("my-model", ignore_errors=True)
        if words[0] == "report":
            assert "error" not in inline.command(monkeypatch, capsys, *words)
        elif any(word.startswith(("hub=", "dry_run=")) for word in words):
            reopened.job(*words)
        else:
            reopened.here(*words)
    assert runs.summary(tmp_path / "outputs/slower")["steps"] == 32 and (tmp_path / "both.html").exists()


def test_the_readmes_own_data(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    reward, use = code("README.md")
    (tmp_path / "my.py").write_text(reward)
    (tmp_path / "reviews.csv").write_text("review,label\n" + "".join(f"{n}?,{n % 2}\n" for n in range(20)))
    (words,) = (words for words in ALL if "output_dir=outputs/reviews" in words)
    rows = runs.metrics(runs.here(tmp_path / "outputs/reviews", *words, f"model.path={model_folder}", "logger=[]"))
    assert len(rows) == 9 and "eval/accuracy" in rows[-1] and rows[1]["grad_norm"] > 0
    exec(use)
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_the_config_reference_is_the_schemas_and_explains_every_key():
    page = (runs.ROOT / "docs" / "config.md").read_text()
    assert page == reference.page(), "Run `make docs`."
    assert all(line.split("|")[3].strip() for line in page.splitlines() if line.startswith("| `"))


@pytest.mark.parametrize("page", [*PAGES, runs.ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_algorithm_of_the_page_on_extending(small, tmp_path):
    (tmp_path / "restless.py").write_text(code("docs/extending.md")[0])
    words = [*small, "algo=grpo", "train.steps=1"]
    (plain,) = runs.metrics(runs.here(tmp_path / "plain", *words))
    mine = [f"algo._target_={tmp_path}/restless.py:Restless", "algo.options.pull=0.01"]
    (own,) = runs.metrics(runs.here(tmp_path / "own", *words, *mine))
    assert own["actor/likelihood"] < -1 and own["loss"] == pytest.approx(
        plain["loss"] + 0.01 * own["actor/likelihood"], abs=1e-6
    )


def test_the_pipeline_from_sft_to_dapo(model_folder, rows_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repository = tiny.write_repository(tmp_path / "gsm8k", dict.fromkeys(["train", "test"], runs.lines(rows_file)))
    scaled = [f"model.path={model_folder}", f"data.repo={repository}", "train.steps=2"]
    sft, dapo = (words for words in ALL if {"output_dir=outputs/sft", "output_dir=outputs/dapo"} & set(words))
    runs.here(tmp_path / "outputs/sft", *sft, *scaled)
    rows = runs.metrics(runs.here(tmp_path / "outputs/dapo", *dapo, *scaled))
    assert rows[1]["actor/kl_loss"] == 0 and rows[1]["grad_norm"] > 0
    assert AutoModelForCausalLM.from_pretrained("outputs/dapo/final").peft_config["default"].r == 16
    assert not hasattr(AutoModelForCausalLM.from_pretrained("outputs/dapo/final/merged"), "peft_config")


def test_the_loss_and_the_advantage_of_the_page_on_extending(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(code("docs/extending.md")[1])
    (words,) = (words for words in ALL if "algo.policy_loss=mine.py:gated" in words)
    (own,) = runs.metrics(runs.here(tmp_path / "own", *small, *words, "train.steps=1"))
    # At a ratio of 1, the gate has the slope of the clipped loss.
    clipped = [word for word in words if not word.startswith(("algo.policy_loss", "algo.options"))]
    (plain,) = runs.metrics(runs.here(tmp_path / "plain", *small, *clipped, "train.steps=1"))
    assert own["grad_norm"] == pytest.approx(plain["grad_norm"]) and own["grad_norm"] > 0
