"""What a whole run makes of its rows and its chat template."""

import shutil
from datetime import date

import pytest
from transformers import AutoTokenizer, GenerationConfig

from tests.support import runs, tiny
from trainers.algorithms import context
from trainers.commands import preview
from trainers.config.errors import ConfigError


def test_a_run_that_is_resumed_on_another_day_gets_the_same_tokens(sft, tmp_path, monkeypatch):
    def run_on(day, folder):
        class Today(date):
            @classmethod
            def today(cls):
                return date(2001, 2, day)

        monkeypatch.setattr(context, "date", Today)
        return runs.here(folder, *sft, f"data.chat_template={template}", "train.steps=2", "checkpoint.every=1")

    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%d') }}" + tiny.TEMPLATE)
    whole = run_on(3, tmp_path / "whole")
    shutil.copytree(whole, tmp_path / "broken", ignore=shutil.ignore_patterns("step-2", "final"))
    runs.assert_same(run_on(14, tmp_path / "broken"), whole, tolerance=0)
    assert runs.results(run_on(14, tmp_path / "later")) != runs.results(whole)


def test_a_token_that_ends_a_call_becomes_an_eos_beside_the_tokenizers(sft, tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    template = tmp_path / "calls.jinja"
    template.write_text(tiny.TEMPLATE.replace("<eos>", calls + "{{ '<unk>' if m.tool_calls else '<eos>' }}"))
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": "1?"}, call]}])
    words = [f"data.train={rows}", f"data.chat_template={template}", "train.steps=1", "train.batch_size=1"]
    final = runs.here(tmp_path / "run", *sft, *words) / "final"
    assert GenerationConfig.from_pretrained(final).eos_token_id == [tiny.EOS, tiny.SPECIAL.index("<unk>"), tiny.STOP]
    assert AutoTokenizer.from_pretrained(final).eos_token == "<eos>"


def test_a_column_beside_the_prompt_is_refused_only_if_no_reward_can_read_it(common, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "1+1?", "context": "abc", "answer": "2"}])
    (tmp_path / "my.py").write_text("def score(completions, context, **others):\n    return list(map(len, context))\n")
    words = [*common, f"data.train={rows}"]
    with pytest.raises(ConfigError, match="line 1 has `context`"):
        runs.call(preview, tmp_path / "math", *words)
    runs.call(preview, tmp_path / "own", *words, "reward=python", f"reward.function={tmp_path}/my.py:score")
