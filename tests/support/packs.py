"""Samples that make hard packs, and the gradients to compare after a pass over them."""

import numpy as np
import torch

from tests.support import tiny
from trainers.data.sample import Sample


def make_samples(prompt_lengths=(9, 1, 14), response_lengths=(1, 9, 17), vocabulary=tiny.VOCABULARY):
    """Groups whose prompts and responses begin alike, with a twin, a prefix, and tokens without loss."""
    random = np.random.default_rng(0)
    start, samples = random.integers(vocabulary, size=4), []
    for length in prompt_lengths:
        prompt = np.concatenate([start, random.integers(vocabulary, size=length)])[:length]
        responses = [random.integers(vocabulary, size=size) for size in response_lengths]
        responses += [responses[-1], responses[-1][:3], np.append(responses[-1][:4], responses[1])]
        for response in responses:
            sample = Sample(prompt, response, np.arange(len(response)) % 5 != 3)
            sample.values["weight"] = random.normal(size=len(response))
            samples.append(sample)
    return samples


def gradients(stock):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in stock.named_parameters()}
