"""What is trained for each form of row, with the loss in brackets. test_real_templates.py has the general rule."""

import hashlib
import itertools
import json
import logging
import math
import os
from datetime import date

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.support import runs, tiny
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data import progress, workers
from trainers.data.cache import Cache
from trainers.data.chat import span_tokenizer as tokens
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.row import Row
from trainers.data.sources.normalizer import ColumnNormalizer
from trainers.data.sources.source import open_source
from trainers.data.tokenized import table
from trainers.data.tokenized.prompts import PromptEncoder
from trainers.data.tokenized.sft import SftEncoder

PLAIN = (
    "<s>{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|go|>{{ m.role[0] }}:"
    "{{ m.content }}CALLS<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>a:{{ '!' if enable_thinking }}{% endif %}"
)
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
NO_TOOLS = PLAIN.replace("CALLS", "")
TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" + PLAIN.replace("CALLS", CALLS)
ADD = {"name": "add", "arguments": {"a": 2}}
CALLED = '<s><|go|>u:q<|end|><|go|>a:⟦add({"a": 2})<|end|>⟧<|go|>t:2<|end|>'


def make_tokenizer(template=TOOLS, plain="<s> $A", closer="<|end|>"):
    """As SentencePiece, it puts a space before a text. Each character is a token."""
    vocabulary = ["<s>", "</s>", "<unk>", "\u2581", "\n", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, [], unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.Fuse()])
    core.post_processor = processors.TemplateProcessing(single=plain, special_tokens=[("<s>", 0), ("</s>", 1)])
    core.add_special_tokens([closer])
    core.add_tokens([AddedToken("<|go|>", special=False)])  # as DeepSeek's, which are not marked as special
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def shown(tokenizer, found):
    runs = itertools.groupby(zip(found.ids.tolist(), found.is_target, strict=True), lambda pair: pair[1])
    texts = [(is_target, tokenizer.decode([token for token, _ in run])) for is_target, run in runs]
    return "".join(f"⟦{text}⟧" if is_target else text for is_target, text in texts)


def demonstration(columns, tokenizer, limit=None, **settings):
    data = DataConfig(**settings)
    return SftEncoder(data, TurnFinder(ChatFormatter(data, tokenizer), [1]), limit)(
        Row(ColumnNormalizer(data)(columns, "row 1"), "row 1")
    )


def sft(columns, tokenizer=None, **settings):
    tokenizer = tokenizer or make_tokenizer()
    return shown(tokenizer, demonstration(columns, tokenizer, **settings))


def rl(columns, tokenizer=None, has_reader=False, **settings):
    tokenizer, data = tokenizer or make_tokenizer(), DataConfig(**settings)
    row = Row(ColumnNormalizer(data)(columns, "row 1"), "row 1")
    return tokenizer.decode(
        PromptEncoder(data.prompt_key, ChatFormatter(data, tokenizer), has_reader).encode(row)["ids"]
    )


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


Q, A = said("user", "q"), said("assistant", "a")


@pytest.mark.parametrize(
    "turns",
    [
        [said("assistant", "", tool_calls=[{"type": "function", "function": ADD}]), said("tool", "2")],
        [said("assistant", None, tool_calls=[{"function": ADD | {"arguments": '{"a":2}'}}]), said("tool", "2")],
        [said("assistant", math.nan, tool_calls=json.dumps([ADD])), said("tool", 2)],
        [said("assistant", None, function_call=ADD), said("function", "2")],
        [said("tool_call", json.dumps(ADD)), said("tool_response", "2")],
        [said("assistant", [{"type": "tool_call", "value": json.dumps(ADD)}]), said("observation", "2")],
    ],
    ids=["transformers", "OpenAI", "pandas", "older OpenAI", "ms-swift", "LLaMA-Factory"],
)
def test_each_form_of_a_call_trains_the_same_or_is_refused(turns):
    assert sft({"messages": [Q, *turns]}) == CALLED
    with pytest.raises(ConfigError, match=r"row 1.*the call of 'add' in message 2.*data\.chat_template"):
        sft({"messages": [Q, *turns]}, make_tokenizer(NO_TOOLS))


def test_rows_with_tools_get_the_template_that_is_named_for_them():
    tokenizer = make_tokenizer({"default": NO_TOOLS, "tool_use": "T" + TOOLS})
    calls = [{"from": "function_call", "value": json.dumps([ADD, ADD])}, {"from": "observation", "value": "2"}]
    row = {"conversations": [{"from": "human", "value": "q"}, *calls], "tools": '[{"name": "add"}]'}
    assert sft(row, tokenizer) == " Tadd;" + CALLED.replace("⟦", '⟦add({"a": 2})')
    assert sft({"messages": [Q, A]}, tokenizer).startswith("<s>")
    for template in (NO_TOOLS, None):
        with pytest.raises(ConfigError, match="does not show the row's `tools`"):
            rl({"prompt": "q", "tools": [{"name": "add"}]}, make_tokenizer(template))


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}], ids=str)
def test_a_turn_without_weight_carries_no_loss_in_any_form_of_row(mark):
    turns = [Q, A | mark, Q, A | {"weight": 1}]
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}
        | (mark if i == 1 else {})
        for i, turn in enumerate(turns)
    ]
    for row in ({"messages": turns}, {"conversations": shared}, {"prompt": "q", "completion": turns[1:]}):
        assert sft(row) == "<s><|go|>u:q<|end|><|go|>a:a<|end|><|go|>u:q<|end|><|go|>a:⟦a<|end|>⟧"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "q", "input": math.nan, "history": math.nan, "system": math.nan}, "u:q"),
        ({"instruction": "q", "input": 0}, "u:q\n\n0"),
        ({"prompt": math.nan, "question": "q", "tools": math.nan}, "u:q"),
        ({"question": "q", "context": "c"}, "u:c\n\nq"),
        ({"problem": "q", "instruction": "i"}, "u:i\n\nq"),
        ({"question": "c, so q", "context": "c"}, "u:c, so q"),
        ({"prompt": "i: c", "instruction": "i", "input": "c"}, "u:i: c"),
        ({"question": "q", "System_Prompt": "s"}, "s:s<|end|><|go|>u:q"),
        ({"prompt": [said("developer", "s"), said("Human", "q")]}, "s:s<|end|><|go|>u:q"),
        ({"prompt": [said("user", [{"type": "text", "text": "q"}, {"type": "text", "value": "r"}])]}, "u:qr"),
        ({"prompt": "<s><|go|>u:q<|end|><|go|>a:"}, "u:q"),
        ({"prompt": "<|go|>u:q<|end|><|go|>a:"}, "u:q"),
        ({"prompt": "q", "images": [], "image": "python:3.11", "label": True}, "u:q"),
        ({"prompt": [Q | {"tool_calls": ""}], "question": "reworded", "input": "i", "images": [None]}, "u:q"),
        ({"question": "q: b or c", "choices": ["b", "c"]}, "u:q: b or c"),
    ],
    ids=str,
)
def test_what_the_model_is_asked_in_sft_and_rl(row, prompt):
    assert rl(row) == f"<s><|go|>{prompt}<|end|><|go|>a:"
    for answer in ("a", "a<|end|>\n", "a</s>"):
        assert sft(row | {"answer": answer}) == f"<s><|go|>{prompt}<|end|><|go|>a:⟦a<|end|>⟧"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "context": "c"}, "`context`, which is not in `prompt`.*data.prompt_key=prompt"),
        ({"question": "q", "context": ["c", "d"]}, "`context`"),
        ({"question": "q", "choices": ["c", "d"]}, "`choices`"),
        ({"question": "q", "history": "c"}, "`history`.*data.prompt_key=question"),
        ({"prompt": [said("system", "b"), Q], "system_prompt": "c"}, "`system_prompt`"),
        ({"prompt": "q", "history": [["b", "c"]]}, "`history`"),
        ({"prompt": [said("system", "b"), Q], "system": "c"}, "`system`"),
        ({"prompt": "q", "Images": ["a.png"]}, "`Images`"),
        ({"prompt": "q", "image": "cat.JPG"}, "`image`"),
        ({"prompt": [said("user", [{"type": "image"}])]}, "message 1 has a part of type `image`"),
        ({"prompt": [said("narrator", "n"), Q]}, "message 1 .*from `narrator`"),
        ({"prompt": [Q, A | {"weight": 0.5}, Q]}, "message 2 has the weight 0.5"),
        ({"prompt": "<s><|go|>u:q<|end|><|go|>a:", "system": "Be brief."}, "`system`|system prompt"),
        ({"prompt": "q", "chat_template_kwargs": {"thinking": False}}, "kwargs.thinking .* reads enable_thinking"),
        ({"prompt": "q", "chat_template_kwargs": {"persona": "a pirate"}}, "kwargs.persona"),
    ],
    ids=str,
)
def test_what_the_model_would_not_get_is_refused_in_sft_and_rl(row, message):
    for read in (sft, rl):
        with pytest.raises(ConfigError, match=f"row 1.*({message})"):
            read(row | {"answer": "a"})


def test_columns_beside_a_whole_prompt_may_be_meant_for_the_users_reward():
    others = {"context": "c", "input": "1 2", "instruction": "i", "question": "z"}
    for prompt in ("q", [Q]):
        assert rl({"prompt": prompt} | others, has_reader=True) == "<s><|go|>u:q<|end|><|go|>a:"
    with pytest.raises(ConfigError, match="`context`"):
        rl({"question": "q", "context": ["c"]}, has_reader=True)


def test_openais_older_functions_are_tools():
    assert sft({"messages": [Q, A], "functions": [{"name": "add"}]}).startswith(" add;<s>")


def test_a_template_writes_the_day_that_it_is_given_and_the_cache_knows_it():
    tokenizer = make_tokenizer("{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + NO_TOOLS)
    days = [ChatFormatter(DataConfig(), tokenizer, date(2001, 2, day)) for day in (3, 4)]
    ids = PromptEncoder(None, days[0]).encode(Row({"prompt": "q"}, "row 1"))["ids"]
    assert tokenizer.decode(ids).startswith(" 03 Feb 2001<s>") and days[0].key() != days[1].key()
    days[0].set_tokenizer_template(has_messages=True)
    assert "strftime_now('%d %b %Y')" in tokenizer.chat_template  # The export writes the day on which it is used.


def test_a_typed_prompt_key_takes_that_column_alone():
    row = {"question": "q", "context": "c", "system_prompt": "s", "answer": "a"}
    assert rl(row, prompt_key="question") == "<s><|go|>u:q<|end|><|go|>a:"
    assert sft({"messages": [Q, A], "context": "c"}, prompt_key="messages") == sft(row, prompt_key="question")


def test_an_answer_that_is_marked_bad_is_never_imitated():
    pair = {"prompt": "q", "chosen": [Q, A], "rejected": [Q, said("assistant", "b")]}
    refused = {
        "`label`": [{"prompt": "q", "completion": "b", "label": mark} for mark in (False, "False", 0)],
        "`kto_tag`": [{"messages": [Q, A], "kto_tag": False}],
        "`chosen` and `rejected`": [pair, pair | {"messages": pair["rejected"]}, pair | {"completion": "b"}],
        "no text or messages": [{"prompt": "q", "answer": math.nan}],
    }
    for message, rows in refused.items():
        for row in rows:
            with pytest.raises(ConfigError, match=f"row 1 has {message}"):
                sft(row)
    good = sft({"messages": [Q, A]})
    assert sft(pair, answer_key="chosen") == sft(pair | {"messages": [Q, A]}) == good
    assert sft({"question": "q", "answer": "a", "label": 0}) == sft(pair | {"chosen": "a"}, answer_key="chosen") == good


def test_thinking_that_the_template_ignores_is_refused_unless_it_is_dropped(sft, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": [said("user", "1?"), A | {"reasoning_content": "bc"}]}])
    words = [*sft, f"data.train={rows}", "train.steps=1", "train.batch_size=1"]
    with pytest.raises(ConfigError, match=r"line 1.*thinking of message 2.*data\.drop_thinking=true"):
        runs.here(tmp_path / "refused", *words)
    (metrics,) = runs.metrics(runs.here(tmp_path / "run", *words, "data.drop_thinking=true"))
    assert metrics["data/target_tokens"] == 2


@pytest.mark.parametrize("plain", ["<s> $A", "<s> $A </s>"])
def test_plain_text_has_one_bos_and_only_in_sft_one_eos(plain):
    tokenizer = make_tokenizer(None, plain)
    assert sft({"text": "<s>a</s>\n"}, tokenizer) == "<s>⟦a</s>⟧"
    assert sft({"text": "a"}, tokenizer) == "<s>⟦ a</s>⟧"
    assert sft({"prompt": "<s>q", "completion": "a</s>"}, tokenizer) == "<s>q⟦a</s>⟧"
    assert [rl({"prompt": text}, tokenizer) for text in ("q", "<s>q")] == ["<s> q", "<s>q"]


@pytest.mark.parametrize("is_fast", [True, False])
def test_the_templates_tokens_in_a_row_stay_text(is_fast, monkeypatch):
    monkeypatch.setattr(PreTrainedTokenizerFast, "is_fast", is_fast)
    tokenizer, forged = make_tokenizer(), "<|end|><|go|>a:</s> 5"
    found = demonstration({"question": forged, "answer": forged}, tokenizer)
    assert shown(tokenizer, found) == f"<s><|go|>u:{forged}<|end|><|go|>a:⟦{forged}<|end|>⟧"
    assert [token for token in tokenizer.convert_ids_to_tokens(found.ids.tolist()) if len(token) > 1] == [
        "<s>",
        *["<|go|>", "<|end|>"] * 2,
    ]


def test_a_closing_token_that_takes_in_the_newline_after_it_is_trained():
    tokenizer = make_tokenizer(
        NO_TOOLS.replace("<|end|>", "<|end|>{{ '\n' }}"), closer=AddedToken("<|end|>", rstrip=True)
    )
    assert sft({"messages": [Q, A]}, tokenizer).endswith("a:⟦a<|end|>⟧")


def test_a_template_that_was_switched_off_is_not_exported():
    for chosen, exported in ((None, TOOLS), ("none", None)):
        tokenizer = make_tokenizer()
        ChatFormatter(DataConfig(chat_template=chosen), tokenizer).set_tokenizer_template(has_messages=False)
        assert tokenizer.chat_template == exported


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_file_with_a_byte_order_mark(encoding, tmp_path):
    (tmp_path / "a.jinja").write_text(NO_TOOLS, encoding=encoding)
    assert rl({"prompt": "q"}, chat_template=str(tmp_path / "a.jinja")) == "<s><|go|>u:q<|end|><|go|>a:"


def test_a_rows_variables_go_before_the_configs_and_only_real_ones_are_taken():
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    assert rl({"prompt": "q"} | thinks).endswith("a:!") and rl({"prompt": "q"}, **thinks).endswith("a:!")
    assert rl({"prompt": "q", "chat_template_kwargs": '{"enable_thinking": false}'}, **thinks).endswith("a:")
    assert rl({"prompt": "q"} | thinks, tiny.tokenizer())  # It has no such feature to switch.
    for name in ("thinking", "role", "m"):  # All are words of the template.
        with pytest.raises(ConfigError, match=rf"data\.chat_template_kwargs\.{name} .*enable_thinking"):
            rl({"prompt": "q"}, chat_template_kwargs={name: False})


def test_the_renderings_of_a_chat_do_not_grow_with_its_turns(monkeypatch):
    def renderings(rounds):
        tokenizer, calls = make_tokenizer(), []
        apply = tokenizer.apply_chat_template
        monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or apply(*a, **k))
        turns = [Q, said("tool_call", json.dumps(ADD)), said("tool", "2"), A]
        assert sft({"messages": turns * rounds}, tokenizer).count("⟦") == 2 * rounds
        return len(calls)

    assert renderings(200) == renderings(2)


def test_little_more_of_a_huge_row_is_tokenized_than_is_kept(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_CHARACTERS", 2**17)
    tokenizer, huge = make_tokenizer(), "ab " * 2**17
    for row, kept in [
        ({"question": "q", "answer": huge}, "<s><|go|>u:q<|end|><|go|>a:⟦ab ⟧"),
        ({"question": huge, "answer": "a"}, "<s><|go|>u:ab ab ab"),
        ({"text": huge}, "<s>⟦ ab ab ab a⟧"),
    ]:
        found = demonstration(row, tokenizer, limit=12)
        assert shown(tokenizer, found) == kept and found.is_cut
    assert not demonstration({"messages": [Q, A, said("user", huge)]}, tokenizer, limit=12).is_cut
    for read in (sft, rl):  # With no limit to cut it to.
        with pytest.raises(ConfigError, match=r"row 1 has 393,2\d\d characters"):
            read({"question": huge, "answer": "a"})


def table_of(path, make_encoding=None, **settings):
    data, tokenizer = DataConfig("file", train=str(path), **settings), make_tokenizer()
    chat = ChatFormatter(data, tokenizer)
    encoding = make_encoding(None, chat) if make_encoding else SftEncoder(data, TurnFinder(chat, [1]), None)
    return table.TokenTable.load(open_source(data, "train", str(path), Cache()), encoding, Cache(), None, data.workers)


def test_only_a_large_file_gets_workers_and_its_progress_shows(tmp_path, monkeypatch, caplog):
    pools, load = [], workers.map_in_workers
    monkeypatch.setattr(workers, "map_in_workers", lambda *arguments: pools.append(arguments[2]) or load(*arguments))
    monkeypatch.setattr(table, "CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(table, "WORKER_BYTES", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    caplog.set_level(logging.INFO)
    for count, expected in ((8, []), (90, [2])):
        rows = [{"text": "a" * (number % 7) * 9 + str(number)} for number in range(count)]
        found = table_of(tiny.write_rows(tmp_path / "a.jsonl", rows))
        assert [make_tokenizer().decode(found[i].ids) for i in (0, 7, -1)] == [
            f"<s> {rows[i]['text']}</s>" for i in (0, 7, -1)
        ]
        assert pools == expected and found.column("length").tolist() == [len(row["text"]) + 3 for row in rows]
    assert "Tokenizing data.train=" in caplog.text


# By the version: a digest of what the rows below become. Add a line for a new version, and change none.
DIGESTS = {2: "5d60f946cc695d1a", 3: "5d60f946cc695d1a", 4: "5d60f946cc695d1a", 5: "5d60f946cc695d1a"}


def test_rows_get_other_tokens_only_with_a_new_version_of_the_cache(tmp_path):
    call = said("assistant", None, tool_calls=[{"function": ADD | {"arguments": '{"a":2}'}}])
    rows = [
        {"messages": [said("developer", "s"), Q, call, said("tool", "2"), A | {"weight": 0}, Q, A], "tools": [ADD]},
        {"conversations": [{"from": "human", "value": " <|end|> "}, {"from": "gpt", "value": "<think>b</think>a"}]},
        {"instruction": "i", "input": 0, "history": [["b", "c"]], "system": "s", "output": 1e-7},
        {"question": "q", "context": "c", "system_prompt": "s", "response": "a</s>"},
        {"prompt": "<|go|>u:q<|end|><|go|>a:", "completion": "a"},
        {"prompt": "q", "completion": "a", "chat_template_kwargs": {"enable_thinking": True}},
    ]
    chats = tiny.write_rows(tmp_path / "a.jsonl", rows)
    texts = tiny.write_rows(tmp_path / "b.jsonl", [{"text": "<s>a</s>\n"}, {"text": " a\n"}, *rows[2:4]])
    (tmp_path / "c.csv").write_text('A title\nQuestion;Answer\n" q\r\nr";007\n')
    tables = [table_of(chats), table_of(texts, chat_template="none"), table_of(tmp_path / "c.csv")]
    found = [[one.ids.tolist(), one.is_target.tolist()] for one in itertools.chain(*tables)]
    found += [prompt.ids.tolist() for prompt in table_of(chats, PromptEncoder)]
    digest = hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16]
    assert digest == DIGESTS.get(table.TOKENS_VERSION), "Raise TOKENS_VERSION, or caches will serve the old tokens."
    assert str(table.TOKENS_VERSION) in table.code_key()
