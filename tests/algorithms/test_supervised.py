"""SFT against the loss of stock transformers, on a padded batch with labels made by hand."""

import textwrap

import peft
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import runs, tiny
from trainers.config.errors import ConfigError


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


# Each row, and its text in pieces: without loss, with loss, without...
ROWS = [
    (
        {"messages": turns("1+1?", "2", "abc", "de 34")},
        ["<user>1+1?<eos><assistant>", "2<eos>", "<user>abc<eos><assistant>", "de 34<eos>"],
    ),
    ({"prompt": "1+2?", "completion": "3"}, ["<user>1+2?<eos><assistant>", "3<eos>"]),
    ({"question": "a", "answer": 123456789}, ["<user>a<eos><assistant>", "123456789<eos>"]),
    ({"text": "abc 123"}, ["a", "bc 123<eos>"]),
]


def stock_loss(model, rows=ROWS):
    tokenizer, ids, labels = tiny.tokenizer(), [], []
    for _, pieces in rows:
        parts = [torch.tensor(tokenizer.encode(piece)) for piece in pieces]
        ids.append(torch.cat(parts))
        labels.append(torch.cat([part if i % 2 else torch.full_like(part, -100) for i, part in enumerate(parts)]))
    return model(input_ids=pad_sequence(ids, True), labels=pad_sequence(labels, True, -100)).loss


@pytest.fixture
def evaluated(tmp_path_factory):
    """A second file of those rows, so that the same labels check the evaluation."""
    path = tmp_path_factory.mktemp("eval") / "rows.jsonl"
    return f"data.eval={tiny.write_rows(path, [row for row, _ in reversed(ROWS)])}"


@pytest.fixture
def chats(sft, tmp_path):
    path = tiny.write_rows(tmp_path / "chats.jsonl", [row for row, _ in ROWS])
    return [*sft, f"data.train={path}", "train.batch_size=4"]


def assert_trains_as(model, folder):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-2, eps=1e-3, weight_decay=0)
    before, *rows = runs.metrics(folder)
    assert before["eval/loss"] == pytest.approx(stock_loss(model).item(), rel=1e-5)
    for row in rows:
        optimizer.zero_grad()
        (loss := stock_loss(model)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        assert [row["loss"], row["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)
    assert rows[-1]["eval/loss"] == pytest.approx(stock_loss(model).item(), rel=1e-4)


@pytest.mark.parametrize("overrides", [[], ["train.micro_tokens=9", "data.workers=2"]], ids=str)
def test_loss_and_weights_equal_the_stock_models(overrides, chats, evaluated, model_folder, tmp_path):
    runs.here(tmp_path, *chats, *overrides, evaluated)
    assert_trains_as(model := AutoModelForCausalLM.from_pretrained(model_folder), tmp_path)
    torch.testing.assert_close(
        runs.weights(tmp_path), {k: model.state_dict()[k] for k in runs.weights(tmp_path)}, atol=5e-5, rtol=0
    )


def test_an_adapter_trains_as_under_peft(chats, evaluated, adapter, model_folder, tmp_path):
    runs.here(tmp_path, *chats, f"model.lora.init={adapter}", evaluated)
    model = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model_folder), adapter, is_trainable=True
    )
    assert_trains_as(model, tmp_path)
    torch.testing.assert_close(runs.weights(tmp_path), peft.get_peft_model_state_dict(model), atol=5e-5, rtol=0)


def test_epochs_count_rows(sft, tmp_path):
    rows = runs.metrics(runs.here(tmp_path, *sft, "train.steps=null", "train.epochs=2", "train.batch_size=5"))
    assert [row["epoch"] for row in rows] == [0.5, 1, 1.5, 2]
    assert rows[0]["tokens"] + rows[1]["tokens"] == rows[2]["tokens"] + rows[3]["tokens"]


def test_rows_that_are_cut_or_have_no_target_are_counted_and_reported(chats, model_folder, tmp_path, caplog):
    (row,) = runs.metrics(runs.here(tmp_path, *chats, "data.max_length=7", "train.steps=1"))
    assert (row["data/cut_rows"], row["data/rows_without_target"], row["data/target_tokens"]) == (4, 2, 9)
    kept = [(None, ["<user>a<eos><assistant>", "123"]), (None, ["a", "bc 123"])]
    assert row["loss"] == pytest.approx(stock_loss(AutoModelForCausalLM.from_pretrained(model_folder), kept).item())
    assert "4 of 4 rows of data.train are cut at data.max_length=7" in caplog.text
    assert "2 of 4 rows of data.train have no token to train on. The first is" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": turns("1?")}], "No row of data.train has a token to train on"),
        ([{"text": "a"}, {"body": "a"}], "line 2 has none of `messages`"),
        ([{"prompt": "a"}], "line 1 has no text or messages in `completion` or `answer`"),
        ([{"messages": [{"from": "human"}]}], "line 1: `messages` must be"),
    ],
)
def test_bad_rows_are_refused_by_line_from_a_loader_worker_too(rows, message, sft, tmp_path):
    with pytest.raises(ConfigError, match=message) as caught:
        runs.here(tmp_path, *sft, f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "data.workers=1")
    assert "\n" not in str(caught.value)


def test_a_base_model_is_exported_with_the_template_it_was_taught(chats, tmp_path, caplog):
    tiny.tokenizer(template=None).save_pretrained(tmp_path / "bare")
    runs.here(tmp_path, *chats, f"model.tokenizer={tmp_path / 'bare'}")
    exported = AutoTokenizer.from_pretrained(tmp_path / "final")
    assert (
        exported.apply_chat_template(turns("a"), add_generation_prompt=True, tokenize=False) == "User: a\n\nAssistant:"
    )
    assert "There is no chat template" in caplog.text


def test_rows_beyond_the_context_are_cut_only_when_asked(sft, tmp_path):
    words = [*sft, "model.config.max_position_embeddings=16"]
    with pytest.raises(ConfigError, match=r"5 of 10 rows .* line 6\. .*set data\.max_length=16"):
        runs.here(tmp_path, *words)
    assert runs.summary(runs.here(tmp_path, *words, "data.max_length=16"))["status"] == "finished"


def test_a_model_with_its_own_code_needs_trust_and_keeps_its_code(chats, evaluated, tmp_path):
    source = tiny.save(tmp_path / "source")
    code = """
        from transformers import LlamaConfig, LlamaForCausalLM

        class OwnConfig(LlamaConfig):
            model_type = "own"

        class OwnModel(LlamaForCausalLM):
            config_class = OwnConfig

            def __init__(self, config):
                super().__init__(config)
                self.model.norm.register_forward_hook(lambda _, __, output: output * 2)
    """
    (source / "own.py").write_text(textwrap.dedent(code))
    auto_map = '"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    config = source / "config.json"
    config.write_text(config.read_text().replace('"model_type": "llama"', f'"model_type": "own", {auto_map}'))
    with pytest.raises(ConfigError, match=r"model\.trust_remote_code=true"):
        runs.here(tmp_path, *chats, f"model.path={source}")
    runs.here(tmp_path, *chats, f"model.path={source}", "model.trust_remote_code=true", evaluated)
    assert_trains_as(AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True), tmp_path)
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "final", trust_remote_code=True)
    assert stock_loss(final).item() == pytest.approx(runs.metrics(tmp_path)[-1]["eval/loss"], rel=1e-4)


def test_a_closing_token_that_is_no_eos_becomes_one(chats, tmp_path):
    (tmp_path / "template.jinja").write_text(tiny.TEMPLATE.replace("<eos>", "<unk>"))
    runs.here(tmp_path, *chats, f"data.chat_template={tmp_path / 'template.jinja'}")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "final")
    assert tokenizer.eos_token == "<unk>" and "<unk>" in tokenizer.chat_template
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "final").generation_config.eos_token_id == [0, 1, 4]


def test_config_overrides_reach_the_model_and_its_export(sft, tmp_path):
    runs.here(tmp_path, *sft, "model.config.rope_parameters.rope_theta=5.0", "model.config.rms_norm_eps=0.5")
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "final").config
    assert (config.rope_parameters, config.rms_norm_eps) == ({"rope_type": "default", "rope_theta": 5.0}, 0.5)
    with pytest.raises(ConfigError, match=r"with model\.config=.*num_hidden_layers"):
        runs.here(tmp_path / "other", *sft, "model.config.num_hidden_layers=3")
