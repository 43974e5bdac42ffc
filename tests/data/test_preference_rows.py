"""The forms in which preferences are published, each against tokens that are marked by hand."""

import itertools
import json

import numpy as np
import pytest

from tests.support import tiny
from tests.support.preferences import said
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.sources.source import open_files
from trainers.data.tokenized.preferences import Flaw, PreferenceEncoder
from trainers.data.tokenized.sft import SftEncoder

ASKED = said("user", "1+1?")
GOOD, BAD = said("assistant", "2"), said("assistant", "ab")
PAIR = ["+<user>1+1?<eos><assistant>[2<eos>]", "-<user>1+1?<eos><assistant>[ab<eos>]"]
HISTORY = said("user", "a") + said("assistant", "b") + ASKED
AFTER_HISTORY = [side.replace("<user>", "<user>a<eos><assistant>b<eos><user>") for side in PAIR]


@pytest.fixture
def read(tmp_path):
    def read_file(content, name="rows.jsonl", kto=False, scores_whole=False, **keys):
        data = DataConfig(**keys)
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        turns = TurnFinder(ChatFormatter(data, tiny.tokenizer()), {tiny.EOS})
        encoder = PreferenceEncoder(SftEncoder(data, turns, data.max_length), kto, scores_whole)
        (row,) = open_files(data, "rows", [path]).rows()
        return encoder.decode(encoder.encode(row))

    return read_file


def marked(example):
    """Return each side as its sign and its text, with the targets in brackets."""
    texts = []
    for side in example.sides:
        text = "+" if side.is_good else "-"
        for is_target, run in itertools.groupby(zip(side.ids, side.is_target, strict=True), key=lambda one: one[1]):
            words = tiny.tokenizer().decode([int(token) for token, _ in run])
            text += f"[{words}]" if is_target else words
        texts.append(text)
    return texts


PAIRS = {
    "text": ({"prompt": "1+1?", "chosen": "2", "rejected": "ab"}, PAIR),
    "a number": ({"question": "1+1?", "chosen": 2, "rejected": "ab"}, PAIR),
    "messages": ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, PAIR),
    "text after messages": ({"prompt": ASKED, "chosen": "2", "rejected": "ab"}, PAIR),
    "the prompt inside both": ({"chosen": ASKED + GOOD, "rejected": ASKED + BAD}, PAIR),
    "UltraFeedback": (
        {"prompt": "1+1?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
        PAIR,
    ),
    "a repeated list": ({"prompt": ASKED, "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, PAIR),
    "earlier turns": ({"chosen": HISTORY + GOOD, "rejected": HISTORY + BAD}, AFTER_HISTORY),
    "earlier turns in the prompt": ({"prompt": HISTORY, "chosen": GOOD, "rejected": BAD}, AFTER_HISTORY),
    "LLaMA-Factory": (
        {
            "conversations": [{"from": "human", "value": "1+1?"}],
            "chosen": {"from": "gpt", "value": "2"},
            "rejected": {"from": "gpt", "value": "ab"},
        },
        PAIR,
    ),
    "a column for SFT": ({"messages": ASKED + GOOD, "chosen": "2", "rejected": "ab"}, PAIR),
    "a long prompt that both texts repeat": (
        {"prompt": "1+1?" * 10, "chosen": "1+1?" * 10 + "2", "rejected": "1+1?" * 10 + "ab"},
        [side.replace("1+1?", "1+1?" * 10) for side in PAIR],
    ),
    "a short one that both responses begin with": (
        {"prompt": "a", "chosen": "ab", "rejected": "ac"},
        ["+<user>a<eos><assistant>[ab<eos>]", "-<user>a<eos><assistant>[ac<eos>]"],
    ),
    "Alpaca": ({"instruction": "1+1?", "input": "", "chosen": "2", "rejected": "ab"}, PAIR),
    "HH": ({"chosen": "1+1? 2", "rejected": "1+1? ab"}, ["+1+1? [2<eos>]", "-1+1? [ab<eos>]"]),
    "through the template already": (
        {"chosen": "<user>1+1?<eos><assistant>2<eos>", "rejected": "<user>1+1?<eos><assistant>ab<eos>"},
        PAIR,
    ),
    "sides of several turns": (
        {"chosen": ASKED + GOOD + said("user", "a") + said("assistant", "b"), "rejected": ASKED + BAD},
        [PAIR[0] + "<user>a<eos><assistant>[b<eos>]", PAIR[1]],
    ),
}


@pytest.mark.parametrize("form", PAIRS)
def test_each_form_of_a_pair(form, read):
    row, sides = PAIRS[form]
    assert marked(read(row)) == sides
    assert marked(read(row, kto=True)) == sides


def test_a_spreadsheet_gives_what_json_does(read):
    assert marked(read("\ufeffPrompt;Chosen;Rejected\r\n1+1?;2;ab\r\n", "rows.csv")) == PAIR
    assert marked(read(f'chosen,rejected\n"{ASKED + GOOD}","{ASKED + BAD}"\n', "rows.csv")) == PAIR
    assert marked(read("prompt,completion,Label\n1+1?,ab,FALSE\n", "rows.csv", kto=True)) == PAIR[1:]
    assert read("prompt,chosen,rejected,margin\na,b,c,1.5\n", "rows.csv").margin == 1.5
    assert read("prompt,chosen,rejected,margin\na,b,,\n", "rows.csv").flaw is Flaw.EMPTY


def test_without_a_template_a_response_continues_its_prompt(read):
    row = {"prompt": "1+1?", "chosen": " 2", "rejected": " ab"}
    assert marked(read(row, chat_template="none")) == ["+1+1?[ 2<eos>]", "-1+1?[ ab<eos>]"]


@pytest.mark.parametrize(
    ("row", "side"),
    [
        ({"prompt": "1+1?", "completion": "2", "label": True}, PAIR[0]),
        ({"prompt": ASKED, "completion": BAD, "label": 0}, PAIR[1]),
        ({"messages": HISTORY + BAD, "label": False}, AFTER_HISTORY[1]),
        ({"prompt": "1+1?", "completion": "ab", "label": False, "chosen": None, "rejected": None}, PAIR[1]),
        ({"instruction": "1+1?", "output": "2", "kto_tag": "true"}, PAIR[0]),
    ],
)
def test_each_form_of_a_labelled_row(row, side, read):
    assert marked(read(row, kto=True)) == [side]


@pytest.mark.parametrize(
    ("row", "flaw"),
    [
        ({"chosen": ASKED + GOOD, "rejected": ASKED + GOOD}, Flaw.EQUAL),
        ({"chosen": "abc", "rejected": "abc"}, Flaw.EQUAL),
        ({"prompt": "a", "chosen": "b", "rejected": "b<eos>"}, Flaw.EQUAL),
        ({"chosen": "1+1? ", "rejected": "1+1? 2"}, Flaw.EMPTY),
        ({"prompt": "a", "chosen": None, "rejected": "b"}, Flaw.EMPTY),
        ({"chosen": ASKED + GOOD, "rejected": ASKED + said("assistant", "")}, Flaw.EMPTY),
        ({"chosen": ASKED + GOOD, "rejected": ASKED}, Flaw.EMPTY),
        ({"chosen": ASKED + GOOD, "rejected": []}, Flaw.EMPTY),
        ({"prompt": "a" * 9, "chosen": "b", "rejected": "c"}, Flaw.CUT_TO_NOTHING),
        ({"chosen": "a" * 12 + "b", "rejected": "a" * 12 + "c"}, Flaw.CUT_TO_NOTHING),
        ({"prompt": "a" * 8, "chosen": "bbb", "rejected": "ccc"}, Flaw.NONE),
    ],
)
def test_flaws(row, flaw, read):
    assert read(row, max_length=12).flaw is flaw


@pytest.mark.parametrize(
    ("row", "kto", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, False, "needs `chosen` and `rejected`"),
        ({"prompt": "a", "completion": "b", "label": True}, False, "use algo=kto"),
        ({"prompt": "a", "chosen": "b", "rejected": True}, False, "`rejected` must be some text"),
        ({"chosen": "b", "rejected": "c"}, False, "Name its column with data.prompt_key"),
        ({"system": "a", "input": "d", "chosen": "ab", "rejected": "ac"}, False, "may have one in `input`"),
        ({"prompt": ASKED + said("assistant", "c"), "chosen": "2", "rejected": "b"}, False, "ends with a turn of"),
        ({"chosen": GOOD, "rejected": BAD}, False, "has no `prompt`"),
        ({"chosen": ASKED + GOOD, "rejected": said("user", "b") + BAD}, False, "answer different prompts"),
        ({"prompt": "c", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, False, "data.prompt_key=chosen"),
        ({"prompt": "a", "context": "cd", "chosen": "b", "rejected": "c"}, False, "has `context`"),
        ({"system": "a", "chosen": "ab", "rejected": "ac"}, False, "no system prompt or tool can be added"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["a.png"]}, False, "has `images`"),
        ({"prompt": "a", "completion": "b"}, True, "has no `label`"),
        ({"prompt": "a", "completion": "b", "label": 4}, True, "`label` is 4"),
        ({"prompt": "a", "completion": "b", "label": None}, True, "`label` is None"),
        ({"prompt": "a", "label": True}, True, "has no response"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused_by_its_line(row, kto, message, read):
    with pytest.raises(ConfigError, match=message) as caught:
        read(row, kto=kto)
    assert "line 1" in str(caught.value)


def test_the_user_may_choose_the_prompt_inside_the_sides(read):
    assert marked(read({"prompt": "c", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, prompt_key="chosen")) == PAIR
    for key, message in (("ctx", "another prompt than `ctx`"), ("nope", "has no `nope`")):
        with pytest.raises(ConfigError, match=message):
            read({"ctx": "c", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, prompt_key=key)


def test_a_reward_model_takes_texts_that_share_nothing_and_only_margins_that_are_numbers(read):
    example = read({"chosen": "ab", "rejected": "c"}, scores_whole=True)
    assert [tiny.tokenizer().decode(np.asarray(side.ids)) for side in example.sides] == ["ab<eos>", "c<eos>"]
    with pytest.raises(ConfigError, match="`margin` must be a number"):
        read({"chosen": "ab", "rejected": "c", "margin": "much"}, scores_whole=True)
    with pytest.raises(ConfigError, match="may have one in `query`"):
        read({"query": "1+1?", "chosen": "2", "rejected": "3"}, scores_whole=True)
