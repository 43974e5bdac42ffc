"""Which tokens carry loss, under templates in the forms of several families. None has generation tags."""

import itertools

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.row import Row
from trainers.data.tokenized.prompts import PromptEncoder
from trainers.data.tokenized.sft import SftEncoder

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}[call {{ call.name }}]{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3 = (
    "<s>{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
)
# It calls the assistant `model`, and folds the system prompt into the first turn.
GEMMA = (
    "<s>{% for m in messages[1:] %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ messages[0].content ~ '\n\n' if loop.first }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# Only the last turn keeps its thinking, and gets an empty block if it has none.
QWEN3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ '<think></think>' if '</think>' not in m.content }}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
# The system prompt moves to the last user's turn.
MISTRAL = (
    "<s>{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.revindex <= 2 }}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
UNCLOSED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
SPECIAL = "<|im_start|> <|im_end|> <|head|> <|body|> <|eot_id|> <start_of_turn> <end_of_turn>"


@pytest.fixture(autouse=True, params=[True, False], ids=["by offsets", "by prefixes"])
def is_fast(request, monkeypatch):
    monkeypatch.setattr(PreTrainedTokenizerFast, "is_fast", request.param)


def make_tokenizer():
    """A token for each byte, and one for ` 4`. It begins plain text with `<s>`."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "\u01204"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("\u0120", "4")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", extra_special_tokens=SPECIAL.split()
    )


def demonstrate(columns, template="none", **settings):
    """The row's text, and the runs of it that carry loss."""
    tokenizer, data = make_tokenizer(), DataConfig(chat_template=template, **settings)
    found = SftEncoder(data, TurnFinder(ChatFormatter(data, tokenizer), [tokenizer.eos_token_id]), None)(
        Row(columns, "row 1")
    )
    runs = itertools.groupby(zip(found.ids.tolist(), found.is_target, strict=True), lambda pair: pair[1])
    return tokenizer.decode(found.ids), [tokenizer.decode([i for i, _ in run]) for is_target, run in runs if is_target]


def conversation(*answers):
    """The user repeats the assistant's words, so that no search for them could find its turns."""
    messages = [{"role": "system", "content": "Be brief."}]
    for answer in answers:
        messages += [{"role": "user", "content": f"Say {answer}"}, {"role": "assistant", "content": answer}]
    return messages


@pytest.mark.parametrize(
    ("template", "closer"),
    [(CHATML, "<|im_end|>"), (LLAMA3, "<|eot_id|>"), (GEMMA, "<end_of_turn>"), (MISTRAL, "</s>")],
    ids=["ChatML", "Llama 3", "Gemma", "Mistral"],
)
def test_the_assistants_turns_and_their_closing_tokens(template, closer):
    answers = ["yes", "", "caf\xe9 </s> \U0001f600", "yes"]
    text, targets = demonstrate({"messages": conversation(*answers)}, template)
    assert targets == [answer + closer for answer in answers]
    assert text == make_tokenizer().apply_chat_template(conversation(*answers), chat_template=template, tokenize=False)


def test_a_role_is_read_whatever_its_spaces_and_case():
    typed = [message | {"role": f" {message['role'].title()} "} for message in conversation("a")]
    assert demonstrate({"messages": typed}, CHATML) == demonstrate({"messages": conversation("a")}, CHATML)


def test_a_blank_prompt_is_not_called_a_missing_column():
    with pytest.raises(ConfigError, match="has no text in `question`"):
        demonstrate({"question": None, "answer": "4"})


def test_a_template_that_trims():
    assert demonstrate({"messages": conversation(" a ", "b\n")}, LLAMA3)[1] == ["a<|eot_id|>", "b<|eot_id|>"]


def test_thinking_is_trained_where_the_template_keeps_it():
    thoughtful, plain = conversation("<think>hm</think>1", "<think>ah</think>2"), conversation("1", "2")
    with pytest.raises(ConfigError, match=r"thinking of message 3.*data\.drop_thinking=true.*\"weight\": 0"):
        demonstrate({"messages": thoughtful}, QWEN3)
    _, targets = demonstrate({"messages": thoughtful}, QWEN3, drop_thinking=True)
    assert targets == ["1<|im_end|>", "<think></think>2<|im_end|>"]
    thoughtful[2]["weight"] = 0
    assert demonstrate({"messages": thoughtful}, QWEN3)[1] == ["<think>ah</think>2<|im_end|>"]
    assert demonstrate({"messages": plain}, QWEN3)[1] == ["1<|im_end|>", "<think></think>2<|im_end|>"]
    _, targets = demonstrate({"messages": plain}, QWEN3, chat_template_kwargs={"enable_thinking": False})
    assert targets == ["1<|im_end|>", "2<|im_end|>"]


def test_tool_calls_are_trained_and_their_results_are_not():
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "look"}]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "Wet."},
    ]
    template = "{% for tool in tools or [] %}{{ tool.name }};{% endfor %}" + CHATML
    text, targets = demonstrate({"messages": messages, "tools": [{"name": "look"}]}, template)
    assert text.startswith("look;") and targets == ["[call look]<|im_end|>", "Wet.<|im_end|>"]


def test_a_template_without_closing_tokens_still_teaches_the_end():
    assert demonstrate({"messages": conversation("a", "b")}, UNCLOSED)[1] == ["a", "b</s>"]


def test_a_template_that_hides_the_content_is_refused():
    with pytest.raises(ConfigError, match="does not show message 3"):
        demonstrate({"messages": conversation("a")}, CHATML.replace("m.content or ''", "m.text"))


def test_turns_in_a_prompt_carry_no_loss():
    messages = conversation("a", "b")
    assert demonstrate({"prompt": messages[:-1], "completion": messages[-1:]}, CHATML)[1] == ["b<|im_end|>"]


@pytest.mark.parametrize(
    ("columns", "text", "targets"),
    [
        ({"text": "abc"}, "<s>abc</s>", ["abc</s>"]),
        ({"prompt": "2+2 = ", "completion": "4."}, "<s>2+2 = 4.</s>", [" 4.</s>"]),
        ({"question": "2+2?", "answer": "4"}, "<s>2+2?\n4</s>", ["\n4</s>"]),
        ({"messages": conversation("a")[1:]}, "<s>User: Say a\n\nAssistant: a</s>\n\n", [" a</s>"]),
    ],
)
def test_a_base_model(columns, text, targets):
    assert demonstrate(columns) == (text, targets)


@pytest.mark.parametrize("template", [CHATML, LLAMA3, "none"], ids=["ChatML", "Llama 3", "none"])
def test_sft_and_rl_give_a_row_the_same_prompt(template):
    row, data = (
        Row({"q": "2+2?", "a": "4"}, "row 1"),
        DataConfig(chat_template=template, prompt_key="q", answer_key="a"),
    )
    chat = ChatFormatter(data, make_tokenizer())
    assert (
        SftEncoder(data, TurnFinder(chat, []), None)(row).sample().prompt_ids.tolist()
        == PromptEncoder("q", chat).encode(row)["ids"].tolist()
    )
