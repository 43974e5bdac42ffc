"""A tiny random model that often calls tools, since each call is one token of its vocabulary.

No text is tokenized as those tokens, so a turn that was decoded and encoded again would show.
"""

import json
import string
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import tiny

TOOLS = Path(__file__).with_name("tools.py")
SPECIAL = ["<|im_end|>", "<unk>", "<|im_start|>"]
END = 0


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


# Each token that the model says, with its weight.
WORDS = {
    "<|im_end|>": 4,
    call("add", a=1, b=2): 2,
    call("add", a=30, b=4): 2,
    call("other"): 1,
    "<tool_call>{add}</tool_call>": 1,
    **dict.fromkeys("0123ab", 0.7),
}
VOCABULARY = {token: index for index, token in enumerate(dict.fromkeys([*SPECIAL, *string.printable, *WORDS]))}


def tokenizer():
    core = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    template = (TOOLS.parents[2] / "trainers/data/chat/chatml_tools.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        unk_token="<unk>",
        extra_special_tokens=SPECIAL[2:],
        chat_template=template,
    )


def _log_weights():
    return torch.tensor([np.log(WORDS.get(word, 1e-5)) for word in VOCABULARY])


@torch.no_grad()
def model():
    stock = tiny.model("phi_head_bias", vocab_size=len(VOCABULARY), eos_token_id=END)
    stock.lm_head.weight *= 0.3
    stock.lm_head.bias.copy_(_log_weights())
    return stock


@torch.no_grad()
def wide_llama():
    """One that vLLM runs. A large channel of the embeddings stands in for the head's bias."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05, "tie_word_embeddings": False}
    stock = tiny.model(vocab_size=len(VOCABULARY), eos_token_id=END, **sizes)
    stock.model.embed_tokens.weight[:, 0] = 30
    stock.lm_head.weight[:, 0] = _log_weights() / 16
    return stock


def save(folder, make=model):
    make().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def stock_gradient(samples, stock=None, weights=None):
    """The gradient of a first update with token-mean weights, from the dumped ids and masks alone."""
    stock = stock or model()
    tokens = sum(sum(mask_of(sample)) for sample in samples)
    for sample in samples:
        log_probs = tiny.stock_log_probs(stock, sample["prompt_ids"], sample["response_ids"])
        scale = weights(sample, log_probs.detach()) if weights else 1
        (-sample["advantage"] * (scale * log_probs)[torch.tensor(mask_of(sample)).bool()].sum() / tokens).backward()
    return {name: parameter.grad for name, parameter in stock.named_parameters()}


def mask_of(sample):
    return sample.get("loss_mask", [1] * len(sample["response_ids"]))


# One step of these moves each weight by minus its gradient.
PLAIN_SGD = ["optim=custom", "optim._target_=torch.optim.SGD", "optim.lr=1", "optim.max_grad_norm=0"]


def assert_stepped_by(gradient, before, after):
    moved = {name: before[name] - after[name] for name in gradient}
    assert max(value.abs().max() for value in gradient.values()) > 1e-3
    torch.testing.assert_close(moved, gradient, atol=2e-6, rtol=1e-3)
