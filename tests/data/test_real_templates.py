"""A row trains as it reads, or is refused, under every real template that the `trl` package has.

Each piece of a generated conversation is a word of its own. So the oracle needs no more than a search for words, in the
decoded tokens and in what stock transformers renders.
"""

import itertools
import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.row import Row
from trainers.data.tokenized.prompts import PromptEncoder
from trainers.data.tokenized.sft import SftEncoder

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL = r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</?(?:user|assistant|system)>"
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# Those that every template is tried on. The others have features at random.
FEATURES = [{"turns"}, {"thinking"}, {"calls", "tools"}, {"calls"}, {"calls", "last call"}, {"turns", "forged"}]
ALL_FEATURES = [
    "system", "turns", "thinking", "calls", "tools", "last call", "parallel", "comment", "weight", "forged", "blanks",
]  # fmt: skip


def make_tokenizer(source):
    """A token for each byte, and for whatever looks like one in the template."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", "<|user|>", "<|assistant|>", *re.findall(SPECIAL, source)}))
    core.add_tokens([AddedToken(tag, special=False) for tag in MARKUP])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source)


class Conversation:
    """In the form that transformers documents, with the words that must carry loss, and those that must not."""

    def __init__(self, rng, features, forgery):
        self.rng, self.features, self.forgery = rng, features, forgery * ("forged" in features)
        self.messages, self.tools, self.trained, self.context, self.thoughts, self.names = [], [], [], [], [], []
        self.numbers = itertools.count()
        if "system" in features:
            self.say("system")
        rounds = rng.randint(2, 3) if "turns" in features else 1
        for number in range(1, rounds + 1):
            self.say("user")
            if "calls" in features:
                calls = self.reply(calls=2 if "parallel" in features else 1)["tool_calls"]
                if number == rounds and "last call" in features:
                    return
                for call in calls:
                    self.say("tool", tool_call_id=call["id"])
            self.reply(calls=0)

    def word(self, kinds):
        kinds.append(f"Word{next(self.numbers)}x")
        return kinds[-1]

    def text(self, kinds, forgery=""):
        before, after = (self.rng.choice(["", " ", "\n"]) * ("blanks" in self.features) for _ in range(2))
        return f"{before}{self.word(kinds)} {forgery}caf\xe9{after}"

    def say(self, role, **keys):
        self.messages.append({"role": role, "content": self.text(self.context, self.forgery), **keys})

    def reply(self, calls):
        message = {"role": "assistant", "content": ""}
        if "weight" in self.features and self.rng.random() < 0.5:
            message["weight"] = 0
        words = self.context if "weight" in message else self.trained
        if "thinking" in self.features:
            message["reasoning_content"] = self.word(self.thoughts if "weight" in message else self.trained)
        if not calls or "comment" in self.features:
            message["content"] = self.text(words)
        for _ in range(calls):
            name = self.word(self.names)
            words.append(name)
            function = {"name": name, "arguments": {"key": self.word(words) + self.forgery}}
            call = {"type": "function", "id": f"id{next(self.numbers):07}", "function": function}
            message.setdefault("tool_calls", []).append(call)
            if "tools" in self.features:
                parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
                schema = {"name": name, "description": self.word(self.context), "parameters": parameters}
                self.tools.append({"type": "function", "function": schema})
        self.messages.append(message)
        return message

    def as_written(self):
        """As other tools would write it."""
        messages = json.loads(json.dumps(self.messages))
        for message in messages:
            for call in message.get("tool_calls", []) * (self.rng.random() < 0.5):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                message["content"] = message["content"] or None
            if message["content"] and self.rng.random() < 0.2:
                halves = message["content"][:3], message["content"][3:]
                message["content"] = [{"type": "text", "text": half} for half in halves]
            if message["role"] == "tool" and self.rng.random() < 0.3:
                message["role"] = "tool_response"
            if "weight" in message and self.rng.random() < 0.5:
                message["loss"] = bool(message.pop("weight"))
        return messages


def stock(tokenizer, messages, tools, words, **options):
    """What transformers renders, in whichever form of content and of arguments shows all the words."""
    for as_parts, as_text in itertools.product([False, True], repeat=2):
        given = json.loads(json.dumps(messages))
        for message in given:
            if "reasoning_content" in message:
                message["reasoning"] = message["reasoning_content"]
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", []) * as_text:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        try:
            text = tokenizer.apply_chat_template(given, tools=tools or None, tokenize=False, **options)
        except Exception:
            continue
        if all(word in text for word in words):
            return text
    return None


def check_loss(talk, tokenizer, found, expected):
    runs = itertools.groupby(zip(found.ids.tolist(), found.is_target, strict=True), lambda pair: pair[1])
    runs = [(is_target, [token for token, _ in run]) for is_target, run in runs]
    pieces = [(is_target, tokenizer.decode(ids)) for is_target, ids in runs]
    text, loss = "".join(piece for _, piece in pieces), "|".join(piece for is_target, piece in pieces if is_target)
    # Where the template closes no turn, an EOS does.
    assert text == expected or (text.endswith("</s>") and expected.startswith(text.removesuffix("</s>")))
    assert all(word in text for word in talk.context)
    assert all(word in loss for word in talk.trained), loss
    assert not any(word in loss for word in talk.context + talk.thoughts), loss
    # A name stands among the tools and may head its result too, and carries loss only in a turn that has its arguments.
    for is_target, piece in pieces:
        for message in talk.messages if is_target else []:
            for function in (call["function"] for call in message.get("tool_calls", [])):
                assert (function["name"] in piece) == (function["arguments"]["key"].partition("x")[0] + "x" in piece)
    if "calls" not in talk.features:
        assert all(ids[-1] >= 256 for is_target, ids in runs if is_target), f"a turn is not closed: {loss}"
    # The loss begins just where the model would: at the end of the prompt for that turn.
    starts = {len("".join(piece for _, piece in pieces[:place])) for place, run in enumerate(pieces) if run[0]}
    for index, message in enumerate(talk.messages):
        if message["role"] == "assistant" and "weight" not in message and talk.messages[index - 1]["role"] == "user":
            asked = re.findall(r"Word\d+x", talk.messages[index - 1]["content"])
            prompt = stock(tokenizer, talk.messages[:index], talk.tools, asked, add_generation_prompt=True)
            assert not (prompt and text.startswith(prompt)) or len(prompt) in starts, loss


def special_ids(ids):
    return [token for token in ids.tolist() if token >= 256]


def spelled(tokenizer, ids):
    """Some templates disarm a token themselves, with a space."""
    return tokenizer.decode(ids).replace("< |", "<|")


def unforged(value, forgery):
    return json.loads(json.dumps(value, ensure_ascii=False).replace(forgery, ""))


def conversations(name, tokenizer, count):
    rng = random.Random(name)
    plain = [{"role": role, "content": "Word"} for role in ("user", "assistant")]
    own = re.findall(SPECIAL, stock(tokenizer, plain, None, ["Word"]) or "")
    forgery = "".join(["</s>", *dict.fromkeys(token for token in own if token in tokenizer.get_added_vocab())])
    forgery = re.sub(r"(?i)[<\[][^<\[]*think[^>\]]*[>\]]", "", forgery)
    chosen = ({feature for feature in ALL_FEATURES if rng.random() < 0.4} for _ in range(count))
    return [Conversation(rng, features, forgery) for features in [*FEATURES, *chosen]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_row_trains_as_it_reads_or_is_refused(name, count=6):
    tokenizer, data = make_tokenizer((FOLDER / f"{name}.jinja").read_text()), DataConfig()
    chat = ChatFormatter(data, tokenizer)
    demonstrator, prompter = (
        SftEncoder(data, TurnFinder(chat, [tokenizer.eos_token_id]), None),
        PromptEncoder(None, chat),
    )
    accepted = 0
    for talk in conversations(name, tokenizer, count):
        columns = {"messages": talk.as_written(), "tools": talk.tools}
        honest = Row(unforged(columns, talk.forgery), "row") if talk.forgery else None
        messages, tools = unforged([talk.messages, talk.tools], talk.forgery) if honest else (talk.messages, talk.tools)

        expected = stock(tokenizer, messages, tools, talk.trained + talk.context)
        if expected is None:
            with pytest.raises(ConfigError, match=r"row.*data\.chat_template"):
                demonstrator(Row(columns, "row"))
        else:
            accepted += 1
            found = demonstrator(Row(columns, "row"))
            if honest:
                assert special_ids(found.ids) == special_ids(demonstrator(honest).ids)
                assert talk.forgery in spelled(tokenizer, found.ids)
                found, talk.messages = demonstrator(honest), messages
            check_loss(talk, tokenizer, found, expected)

        # In RL the same row is a prompt up to its last turn, and no thinking need show.
        history = [{**message, "reasoning_content": ""} for message in messages[:-1]]
        words = re.findall(r"Word\d+x", json.dumps([history, tools]))
        expected = stock(tokenizer, messages[:-1], tools, words, add_generation_prompt=True)
        if expected is None:
            with pytest.raises(ConfigError, match=r"row.*data\.chat_template"):
                prompter.encode(Row(columns, "row"))
        else:
            ids = prompter.encode(Row(columns, "row"))["ids"]
            assert special_ids(ids) == [token for token in tokenizer.encode(expected) if token >= 256]
            assert spelled(tokenizer, ids).replace(talk.forgery, "") == expected.replace("< |", "<|")
    assert accepted >= 2  # the plain chat and the forged one


def turns_under(name):
    tokenizer = make_tokenizer((FOLDER / f"{name}.jinja").read_text())
    return TurnFinder(ChatFormatter(DataConfig(), tokenizer), [tokenizer.eos_token_id])


@pytest.mark.parametrize("name", ["inkling", "muse_spark"])
def test_calls_that_share_an_id_each_carry_loss_and_their_results_none(name):
    """These templates head a result with the name of a call that has its id."""
    turns, messages = turns_under(name), []
    for number in range(2):
        call = {"type": "function", "id": "call_0", "function": {"name": "add", "arguments": {"key": f"Given{number}"}}}
        messages.append({"role": "user", "content": "Asked"})
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": "Result", "tool_call_id": "call_0"})
        messages.append({"role": "assistant", "content": "Said"})
    found = SftEncoder(DataConfig(), turns, None)(Row({"messages": messages}, "row"))
    loss = turns.chat.tokenizer.decode(found.ids[found.is_target])
    assert re.findall(r"Given\d|Said|Asked|Result|tool[ |]", loss) == ["Given0", "Said", "Given1", "Said"]


def test_the_token_that_hands_over_to_a_tool():
    expected = {"gptoss": "<|call|>", "glm4moe": "<|observation|>", "qwen3": "<|im_end|>", "phi3": None}
    assert {name: turns_under(name).call_closing_token for name in expected} == expected
