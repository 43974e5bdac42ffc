"""Replacing a module's forward."""

import copy
import functools

import pytest
import torch

from trainers.models.patching import has_replaced_forward, replace_forward

ONE = torch.ones(1)


def scaling_by(factor):
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(factor)
    return layer


def plus_one(forward, x):
    return forward(x) + 1


def add_one_to(layer):
    return replace_forward(layer, functools.partial(plus_one, layer.forward))


def test_replacements_stack_and_come_off_in_reverse():
    layer = scaling_by(10)
    with add_one_to(layer) as first:
        with add_one_to(layer):
            assert layer(ONE) == 12
            with pytest.raises(RuntimeError, match="replaced again"):
                first.remove()
        assert layer(ONE) == 11
    first.remove()
    assert layer(ONE) == 10 and not has_replaced_forward(layer)


def test_a_deep_copy_runs_on_its_own_parameters():
    layer = scaling_by(10)
    add_one_to(layer)
    add_one_to(layer)
    twin = copy.deepcopy(layer)
    twin.weight.fill_(20)
    assert (layer(ONE), twin(ONE)) == (12, 22)
