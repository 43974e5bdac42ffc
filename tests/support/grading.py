"""Asking a reward directly, with no run around it."""

from trainers.rewards.base import RewardInput


def reward_input(texts, columns, prompt="q"):
    ids = [[len(text)] * len(text) for text in texts]
    raw_texts = [f"{texts[0]}<eos>", *texts[1:]]
    return RewardInput(prompt, texts, ids, columns, f"<user>{prompt}<assistant>", raw_texts, [[text] for text in texts])


def outcomes(pending):
    """Each response's score, else its failure, else None."""
    return [grade.score if grade.has_score else grade.failure for grade in pending(lambda: None)]
