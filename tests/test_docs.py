"""The manual's commands."""

import re
import shlex

import pytest
from transformers import AutoModelForCausalLM

from tests.support import runs, tiny


def commands(page):
    text = page.read_text().replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^python -m trainers (.*)", text, re.MULTILINE)]


PAGES = [runs.ROOT / "README.md", *sorted((runs.ROOT / "docs").glob("*.md"))]
SINGLE_RUNS = [words for page in PAGES for words in commands(page) if words[0][0] not in "-["]


@pytest.mark.parametrize("words", SINGLE_RUNS, ids=" ".join)
def test_each_command_is_valid(words):
    assert runs.previewed(*words)


def test_the_pipeline_from_sft_to_dapo(model_folder, rows_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repository = tiny.write_repository(tmp_path / "gsm8k", dict.fromkeys(["train", "test"], runs.lines(rows_file)))
    scaled = [f"model.path={model_folder}", f"data.repo={repository}", "train.steps=2"]
    sft, dapo = commands(runs.ROOT / "docs" / "lora.md")
    runs.here(tmp_path / "outputs/sft", *sft, *scaled)
    rows = runs.metrics(runs.here(tmp_path / "outputs/dapo", *dapo, *scaled))
    assert rows[1]["actor/kl_loss"] == 0 and rows[1]["grad_norm"] > 0
    assert AutoModelForCausalLM.from_pretrained("outputs/dapo/final").peft_config["default"].r == 16
    assert not hasattr(AutoModelForCausalLM.from_pretrained("outputs/dapo/final/merged"), "peft_config")
