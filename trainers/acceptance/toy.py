"""A task that a tiny random model learns in seconds: to answer a prompt such as `c47?` with `cccc`.

The letter is three tokens back, so the model cannot learn it without attention.
"""

import json
import random
import string
from pathlib import Path

from trainers.acceptance.reward import RESPONSE_TOKENS, repeats_letter

LETTERS = "abcd"
HELD_OUT = 64
REWARD = ["reward=python", f"reward.function={repeats_letter.__module__}:{repeats_letter.__name__}"]


def settings(folder: Path) -> list[str]:
    """Return the settings of a GRPO run on the task. Its files are written into the new `folder` on the first call."""
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        _write_model(partial)
        _write_rows(partial)
        partial.rename(folder)
    return [
        "algo=grpo",
        f"model.path={folder}",
        "logger=[]",
        *REWARD,
        "data=file",
        f"data.train={folder / 'train.jsonl'}",
        f"data.eval={folder / 'held_out.jsonl'}",
        "train.batch_size=16",
        "rollout=builtin",
        "rollout.samples=8",
        f"rollout.max_new_tokens={RESPONSE_TOKENS}",
    ]


def _write_model(folder: Path) -> None:
    # These take seconds to import, and only the first part that trains needs them.
    import torch
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate(["<eos>", "?", *LETTERS, *string.digits])}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="<eos>"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    characters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<eos>").save_pretrained(folder)
    config = AutoConfig.for_model(
        "qwen3",
        vocab_size=len(vocabulary),
        eos_token_id=vocabulary["<eos>"],
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.05,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _write_rows(folder: Path) -> None:
    rows = [{"prompt": f"{letter}{number:02}?", "answer": letter} for letter in LETTERS for number in range(100)]
    random.Random(0).shuffle(rows)
    for name, split in {"held_out": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in split))
