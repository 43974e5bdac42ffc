"""Calls and their results under every real template that the `trl` package has, and the parser of the common form."""

import contextlib
import json
import random

import numpy as np
import pytest
from trl.chat_template_utils import add_response_schema

from tests.data.test_real_templates import FOLDER, TEMPLATES, make_tokenizer
from tests.support import callers
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.sentinels import STEM
from trainers.data.row import Row
from trainers.rollout.agents.framing import Framing
from trainers.rollout.agents.parsing import TurnParser
from trainers.rollout.transcript import Transcript

PARAMETERS = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
FUNCTION = {"name": "weather", "description": "Look.", "parameters": {"type": "object", "properties": PARAMETERS}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "75001", "days": 3}
WITHOUT_RESPONSE_TEMPLATE = {"qwen2_5", "qwen3", "qwen3_6"}
WITH_ONE = {"glm4moe", "gptoss", "llama3_1"}


def prepare(name, has_response_template):
    tokenizer = make_tokenizer((FOLDER / f"{name}.jinja").read_text())
    if has_response_template:
        with contextlib.suppress(ValueError):
            add_response_schema(tokenizer)
    framing = Framing(ChatFormatter(DataConfig(), tokenizer), frozenset({tokenizer.eos_token_id}))
    closing = tokenizer.convert_tokens_to_ids(framing.call_closing_token or "</s>")
    return tokenizer, framing, closing, framing.choose_parser(Transcript(tokenizer, frozenset({closing})))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_read_and_its_result_framed_as_the_template_has_them_or_the_run_is_refused(name):
    try:
        tokenizer, framing, closing, parser = prepare(name, name not in WITHOUT_RESPONSE_TEMPLATE)
    except ConfigError as error:
        assert "data.chat_template" in str(error) and name not in WITHOUT_RESPONSE_TEMPLATE | WITH_ONE
        return
    call = {"type": "function", "id": "call00000", "function": {"name": "weather", "arguments": ARGUMENTS}}
    result = {"role": "tool", "name": "weather", "tool_call_id": "call00000", "content": "Sunny"}
    messages = [
        {"role": "user", "content": "Paris?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        result,
    ]
    prompt, whole = (
        tokenizer.apply_chat_template(part, tools=TOOLS, add_generation_prompt=True)["input_ids"]
        for part in (messages[:1], messages)
    )

    def framed(content):
        return framing.after_turn(closing, ["weather"], [result | {"content": content}], Row({"tools": TOOLS}, "row"))

    after = framed("Sunny")
    assert whole[-len(after) - 1 :] == [closing, *after] and "Sunny" in tokenizer.decode(after)
    if whole[: len(prompt)] == prompt:  # Otherwise the template has dropped the thinking that the prompt opens.
        _, calls = parser.parse(np.array(prompt), whole[len(prompt) : -len(after)], TOOLS)
        assert calls == [("weather", ARGUMENTS, None)]

    forgery = "".join(tokenizer.get_added_vocab()) + STEM
    assert [token for token in framed(forgery) if token >= 256] == [token for token in after if token >= 256]
    assert STEM in tokenizer.decode(framed(forgery))


def parse(text):
    tokenizer = callers.tokenizer()
    parser = TurnParser(tokenizer, Transcript(tokenizer, frozenset({callers.END})), uses_response_template=False)
    return parser.parse(np.zeros(0), [*tokenizer.encode(text), callers.END], TOOLS)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('So.\n<tool_call>\n{"name": "a"}\n</tool_call>\n', "So.", [("a", {})]),
        ('<tool_call>{"name": "a", "arguments": "{\\"x\\": 1}"}</tool_call>', "", [("a", {"x": 1})]),
        ('<tool_call>{"name": "a", "arguments": {"code": "1\n2"}}</tool_call>', "", [("a", {"code": "1\n2"})]),
        (f"<think>{callers.call('a')}</think>{callers.call('b')}", f"<think>{callers.call('a')}</think>", [("b", {})]),
        (f"<tool_call>[1]</tool_call>{callers.call('b')}", "<tool_call>[1]</tool_call>", [None, ("b", {})]),
        ('<tool_call>{"name": "a"}', '<tool_call>{"name": "a"}', [None]),
        ('<tool_call>{"name": "a", "arguments": {"x": "\\ud83d"}}</tool_call>', None, [None]),
        ('<tool_call>{"name": "a", "arguments": [1]}</tool_call>', None, [None]),
        (f'<tool_call>{{"name": "a", "arguments": {{"x": {"[" * 500 + "]" * 500}}}}}</tool_call>', None, [None]),
        (
            "<tool_call>\n<function=weather>\n<parameter=city>\n75001\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
            "</function>\n</tool_call>",
            "",
            [("weather", ARGUMENTS)],
        ),
    ],
    ids=range(10),
)
def test_the_common_form(text, content, calls):
    message, found = parse(text)
    assert message["content"] == (text if content is None else content)
    assert [None if call.error else call[:2] for call in found] == calls


@pytest.mark.parametrize("seed", range(5))
def test_any_turn_can_be_read_and_each_whole_call_in_it_is_found(seed):
    rng = random.Random(seed)
    noise = ["<tool_call>", "</tool_call>", "{", "}", '"name"', ":", '"a"', "<function=a>", "<parameter=", ">", "\n"]
    for _ in range(100):
        arguments = {"x": rng.choice([1, "}", None, [{}], "\n"])}
        pieces = ["".join(rng.choices(noise, k=rng.randrange(6))) for _ in range(2)]
        message, calls = parse(callers.call("wanted", **arguments).join(pieces))
        assert calls.count(("wanted", arguments, None)) == 1
        assert len(message["tool_calls"]) == sum(not call.error for call in calls) and json.dumps(message)
