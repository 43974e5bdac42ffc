import json

import pytest

from tests.support import runs, tiny
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.row import Row
from trainers.data.sources.arithmetic import arithmetic
from trainers.data.sources.source import open_source
from trainers.data.stream import EpochStream
from trainers.data.tokenized.prompts import PromptEncoder

ROWS = [{"question": "caf\xe9 \u2028 1+1?", "answer": "007"}, {"question": "2+2?", "answer": 4}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    return list(open_source(DataConfig("file"), "train", str(tmp_path / "rows.jsonl"), Cache()).rows())


def prompt_text(columns, **settings):
    tokenizer = tiny.tokenizer()
    data = DataConfig(**settings)
    return tokenizer.decode(
        PromptEncoder(data.prompt_key, ChatFormatter(data, tokenizer)).encode(Row(columns, "row 1"))["ids"]
    )


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\n \n").strip().encode(),
    ],
    ids=["clean", "BOM", "UTF-16", "CRLF", "blank lines"],
)
def test_a_file_as_people_save_it(content, tmp_path):
    assert [row.columns for row in read(tmp_path, content)] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"a": 1}\n\n{"a": \n', "line 3 is not valid JSON"),
        (b'{"a": 1}\n[1]\n', "line 2 is not a JSON object"),
        (b'{"a": 1}\n{"a": "\xe9"}\n', "line 2 is not UTF-8"),
        (b"[" * 100_000, "line 1 is nested more than 64 deep"),
    ],
    ids=["empty", "cut", "list", "Latin-1", "deep"],
)
def test_a_broken_file_is_refused_by_line(content, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content)


def test_gsm8k_is_read_by_subset_and_split(tmp_path):
    rows = {split: [{"question": f"{split}?", "answer": "So.\n#### 72"}] for split in ("train", "test")}
    tiny.write_repository(tmp_path, rows)
    data = runs.job("data=gsm8k", f"data.repo={tmp_path}").config.data
    sources = [open_source(data, key, getattr(data, key), Cache()) for key in ("train", "eval")]
    assert [[row.columns for row in source.rows()] for source in sources] == list(rows.values())


def test_the_embedded_task_is_right_and_its_held_out_split_unseen():
    def problem(row):
        a, sign, b = row["question"].removeprefix("What is ").removesuffix("?").split()
        assert int(row["answer"]) == int(a) + int(sign + b) and 0 < int(row["answer"]) < 100
        return sign, frozenset((a, b))

    train, test = ({problem(row) for row in arithmetic(split)} for split in ("train", "test"))
    assert len(train) > 5000 and len(test) > 150 and not train & test


def test_prompts_get_the_chat_template():
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    assert prompt_text({"question": "1+1?"}) == "<user>1+1?<eos><assistant>"
    assert prompt_text({"prompt": chat}) == "<user>a<eos><assistant>b<eos><user>c<eos><assistant>"
    assert prompt_text({"prompt": chat[:2]}) == "<user>a<eos><assistant>b"
    assert prompt_text({"q": "1", "prompt": "2"}, prompt_key="q", chat_template="none") == "1"
    template = "{{ messages[0].content }}{{ mark }}"
    assert prompt_text({"prompt": "a"}, chat_template=template, chat_template_kwargs={"mark": "?"}) == "a?"


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"query": "a"}, "data.prompt_key"), ({"prompt": " "}, "must be some text"), ({"prompt": [{"a": 1}]}, "messages")],
)
def test_a_row_without_a_prompt_is_refused(columns, message):
    with pytest.raises(ConfigError, match=f"row 1.*{message}"):
        prompt_text(columns)


def test_each_epoch_has_every_row_once_in_an_order_set_by_the_seed():
    def order(seed, positions):
        stream = EpochStream(range(10), seed, shuffle=True)
        return [stream[position] for position in positions]

    first, second = order(0, range(10)), order(0, range(10, 20))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second and first != order(1, range(10))
    assert order(0, range(19, -1, -1)) == (first + second)[::-1]
