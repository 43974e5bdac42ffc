"""The experts as an accelerator decodes them, with the portable product in place of its kernel."""

from unittest import mock

import pytest
import torch

from tests.support import tiny
from trainers import kernels
from trainers.rollout.decoding import few_rows


@pytest.mark.parametrize("case", ["qwen3_moe", "qwen3_next", "phimoe_window_in_mask", "gpt_oss_sinks"])
@torch.no_grad()
def test_experts_take_our_product_and_give_the_stock_result(case):
    experts = next(module for module in tiny.model(case).modules() if hasattr(module, "has_gate"))
    torch.manual_seed(0)
    hidden = torch.randn(7, experts.config.hidden_size)
    weights, choices = torch.rand(7, experts.num_experts).topk(2)
    with mock.patch.object(kernels, "grouped_product", wraps=kernels.grouped_product) as product:
        result = few_rows._experts_forward(experts, hidden, choices, weights)
    assert product.call_count == 2
    torch.testing.assert_close(result, experts(hidden, choices, weights))
