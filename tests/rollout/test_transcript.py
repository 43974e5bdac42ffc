import numpy as np

from tests.support import tiny
from trainers.rollout.base import Response
from trainers.rollout.transcript import Transcript


def test_a_reward_sees_the_special_tokens_that_the_model_wrote():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<think>", "</think>", "<extra_7>"]})
    spans = [("<think>1</think><pad>2<extra_7><stop>", True), ("<user>3<eos><assistant>", False), ("4<eos>", True)]
    ids = [tokenizer.encode(text) for text, _ in spans]
    is_own = np.repeat([own for _, own in spans], [len(span) for span in ids])
    response = Response(np.concatenate(ids), np.zeros(len(is_own)), False, is_own)
    transcript = Transcript(tokenizer, frozenset([tiny.EOS, tiny.STOP]))
    assert transcript.text(response) == "<think>1</think>2<extra_7>34"
    assert transcript.turn(ids[0]) == "<think>1</think>2<extra_7>"
    assert transcript.own_words(response) == ["<think>1</think>2", "4"]
