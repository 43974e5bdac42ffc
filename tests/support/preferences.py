"""Rows of preferences for the tiny models, and their losses as stock transformers gives them, one text at a time."""

import torch
import torch.nn.functional as F

from tests.support import tiny

# A prompt, its chosen and its rejected response. They differ in length, and some begin alike.
TRIPLES = [
    ("1+1?", "2", "11 abc"),
    ("12+30?", "42", "43"),
    ("abc", "de 34 de", "d"),
    ("1+2?", "3", "a+b"),
    ("9-9?", "0 abcde", "0 abc"),
]
MARGINS = [0.0, 1.0, 0.5, 2.0, 0.0]
LABELS = [True, False, False, True, True]


def said(role, text):
    return [{"role": role, "content": text}]


PAIRS = [
    {"prompt": said("user", prompt), "chosen": said("assistant", chosen), "rejected": said("assistant", rejected)}
    for prompt, chosen, rejected in TRIPLES
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if label else "rejected"], "label": label}
    for pair, label in zip(PAIRS, LABELS, strict=True)
]


def ids(prompt, response):
    encode = tiny.tokenizer().encode
    return encode(f"<user>{prompt}<eos><assistant>"), encode(f"{response}<eos>")


def log_ratio(model, reference, prompt, response):
    """Return the sum over the response, and its length."""
    log_probs = tiny.stock_log_probs(model, *ids(prompt, response))
    if reference:
        log_probs = log_probs - tiny.stock_log_probs(reference, *ids(prompt, response)).detach()
    return log_probs.sum(), len(log_probs)


def dpo(model, reference, kind, beta, gamma=0.5):
    losses = []
    for prompt, *sides in TRIPLES:
        (good, n_good), (bad, n_bad) = (log_ratio(model, kind != "simpo" and reference, prompt, one) for one in sides)
        by_kind = {
            "sigmoid": -F.logsigmoid(beta * (good - bad)),
            "ipo": (good / n_good - bad / n_bad - 1 / (2 * beta)) ** 2,
            "simpo": -F.logsigmoid(beta * (good / n_good - bad / n_bad) - gamma),
        }
        losses.append(by_kind[kind])
    return torch.stack(losses).mean()


def kto(model, reference, beta, good_weight, bad_weight):
    rows = [(triple[0], triple[1 if label else 2]) for triple, label in zip(TRIPLES, LABELS, strict=True)]
    mismatched = [log_ratio(model, reference, prompt, rows[index - 1][1])[0] for index, (prompt, _) in enumerate(rows)]
    z = torch.stack(mismatched).mean().clamp(min=0).detach()
    losses = []
    for row, label in zip(rows, LABELS, strict=True):
        d, _ = log_ratio(model, reference, *row)
        good, bad = (1 - torch.sigmoid(beta * (d - z)), 1 - torch.sigmoid(beta * (z - d)))
        losses.append(good_weight * good if label else bad_weight * bad)
    return torch.stack(losses).mean()


def score(classifier, prompt, response):
    prompt_ids, response_ids = ids(prompt, response)
    return classifier(input_ids=torch.tensor([prompt_ids + response_ids])).logits[0, 0]


def bradley_terry(classifier, center):
    losses = []
    for (prompt, *sides), margin in zip(TRIPLES, MARGINS, strict=True):
        good, bad = (score(classifier, prompt, side) for side in sides)
        losses.append(-F.logsigmoid(good - bad - margin) + center * (good + bad) ** 2)
    return torch.stack(losses).mean()


def write(folder):
    """Return the overrides that name the rows of each algorithm."""
    files = {
        "dpo": PAIRS,
        "kto": LABELLED,
        "reward_model": [pair | {"margin": margin} for pair, margin in zip(PAIRS, MARGINS, strict=True)],
    }
    paths = {algo: tiny.write_rows(folder / f"{algo}.jsonl", rows) for algo, rows in files.items()}
    return {algo: [f"algo={algo}", f"data.train={path}", f"data.eval={path}"] for algo, path in paths.items()}
