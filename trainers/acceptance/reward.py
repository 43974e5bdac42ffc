"""The toy task's reward. The reward's process imports this file, so it imports nothing itself."""

RESPONSE_TOKENS = 4


def repeats_letter(completions: list[str], answer: list[str]) -> list[float]:
    """Return the share of each response's tokens that are its prompt's letter."""
    return [text.count(letter) / RESPONSE_TOKENS for text, letter in zip(completions, answer, strict=True)]
