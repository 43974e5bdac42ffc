import collections
import copy
import dataclasses
import itertools

import numpy as np
import pytest
import torch

from tests.support import runs, tiny
from tests.support.sampling import STOPS, requests, sample, tokens
from trainers.config.errors import RunError
from trainers.config.schema import Config, RolloutConfig, TrainConfig
from trainers.devices.cpu import Cpu
from trainers.kernels import BLOCK
from trainers.models.fast_path import wrap_causal_lm
from trainers.rollout.base import Demand, Request, Sampling, Turn, WorkQueue
from trainers.rollout.builtin import BuiltinSampler
from trainers.rollout.decoding.block_manager import SCRATCH_BLOCK, blocks_for
from trainers.rollout.decoding.sampling import SampleRng, sample_tokens
from trainers.rollout.decoding.scheduler import Scheduler


def assert_drawn_from(counts, probabilities):
    """Pearson's test, at five standard deviations. Rare outcomes are pooled."""
    assert all(probabilities.get(outcome, 0) > 0 for outcome in counts)
    total, bins = counts.total(), collections.defaultdict(lambda: np.zeros(2))
    for outcome, probability in probabilities.items():
        if probability:
            bins[outcome if probability * total >= 10 else "rare"] += counts[outcome], probability * total
    statistic = sum((seen - due) ** 2 / due for seen, due in bins.values())
    assert statistic < len(bins) + 5 * (2 * len(bins)) ** 0.5


@pytest.mark.parametrize("case", [*tiny.FAST, *tiny.PLAIN])
def test_recorded_log_probs_are_the_stock_models(case):
    stock = tiny.model(case)
    # LongRoPE switches within a long response, where the stock cache and the stock forward disagree too.
    asked = requests((33, 64)) if "longrope" in case else requests()
    groups = sample(wrap_causal_lm(copy.deepcopy(stock), 1.0, 128), asked, Sampling(3, 40, STOPS, 0.8))
    for request, group in zip(asked, groups, strict=True):
        for response in group:
            expected = tiny.stock_log_probs(stock, request.prompt_ids, response.ids, 0.8).detach()
            torch.testing.assert_close(torch.from_numpy(response.log_probs), expected, atol=1e-4, rtol=0)
            assert tiny.EOS not in response.ids[:-1]
            assert response.truncated == (response.ids[-1] != tiny.EOS)
            assert len(response.ids) == 40 or not response.truncated


@pytest.mark.parametrize("case", ["llama", "gpt2", "mamba"])
def test_greedy_equals_generate(case):
    stock, asked = tiny.model(case), requests()
    groups = sample(wrap_causal_lm(copy.deepcopy(stock), 1.0, 128), asked, Sampling(1, 40, STOPS, 0.0))
    for request, (response,) in zip(asked, groups, strict=True):
        ids = torch.from_numpy(request.prompt_ids).long()[None]
        output = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, do_sample=False)
        assert response.ids.tolist() == output[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    "budgets",
    [
        {"kv_tokens": 1},
        {"kv_tokens": 200},
        {"kv_tokens": 400},
        {"max_sequences": 1},
        {"max_sequences": 7},
        {"micro_tokens": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("case", ["llama", "gemma2_soft_caps", "qwen3_5"])
def test_budgets_do_not_change_the_samples(case, budgets):
    model, sampling = wrap_causal_lm(tiny.model(case), 1.0, 256), Sampling(5, 70, STOPS)
    assert tokens(sample(model, requests(), sampling, **budgets)) == tokens(sample(model, requests(), sampling))


@pytest.mark.parametrize("budgets", [{}, {"kv_tokens": 1}, {"kv_tokens": 300}, {"max_sequences": 7}], ids=str)
def test_decoding_many_tokens_between_looks_draws_the_same_and_stays_within_the_context(budgets, monkeypatch):
    model = wrap_causal_lm(tiny.model("gpt2", max_position_embeddings=64 + 37), 1.0, 256)
    expected = sample(model, requests(), Sampling(5, 37, STOPS))
    monkeypatch.setattr(Cpu, "lookahead", 16)
    groups = sample(model, requests(), Sampling(5, 37, STOPS), **budgets)
    assert tokens(groups) == tokens(expected) and any(response.truncated for response in groups[2])


@pytest.mark.parametrize("seed", range(60))
def test_the_scheduler_gives_each_row_its_own_past_and_frees_every_block(seed):
    """The cache holds tokens in place of keys, so a row must find its own sequence in its blocks.

    Episodes go on after a random wait, with a reply or with a part of their history rewritten.
    """
    random = np.random.default_rng(seed)
    asked, samples, limit = requests(random.integers(1, 100, size=5)), random.integers(1, 7), random.integers(1, 90)
    capacity = blocks_for(100 + 3 * limit + 2 * 40) + int(random.integers(40))
    sequences, lookahead = int(random.integers(1, 20)), int(random.choice([1, 5]))
    scheduler = Scheduler(STOPS, capacity, sequences, lookahead)
    later = [
        Turn((group, sample), request.prompt_ids, limit, (group, sample))
        for group, request in enumerate(asked)
        for sample in range(samples)
    ]
    cache, turns = np.full((capacity + 1, BLOCK), -1), collections.Counter()
    while True:
        for _ in range(min(len(later), random.integers(1, 9))):
            scheduler.add(later.pop(0))
        batch = scheduler.schedule()
        if batch is None:
            break
        owners = batch.sample_rows()
        drawn = random.choice(3, size=(batch.steps, len(owners)), p=[0.02, 0.9, 0.08])
        sources, places = np.array(batch.block_copies, dtype=int).reshape(-1, 2).T
        cache[places] = cache[sources]
        written = []
        for index, row in enumerate(batch.sequences):
            sequence = np.array([*row.ids, *drawn[:-1, owners.tolist().index(index)]])
            slots = (np.array(row.block_table)[:, None] * BLOCK + np.arange(BLOCK)).ravel()[: len(sequence)]
            new = slice(row.num_cached if batch.is_prefill else row.length - 1, None)
            cache.flat[slots[new]] = sequence[new]
            written.append((slots, sequence))
        assert all((cache.flat[slots] == sequence).all() for slots, sequence in written)
        assert len(owners) <= sequences and (cache[SCRATCH_BLOCK] == -1).all()
        for turn, response in scheduler.postprocess(batch, drawn, np.zeros(drawn.shape)):
            turns[turn.episode] += 1
            if turns[turn.episode] == 3:
                scheduler.paused.release(turn.episode)
                continue
            history = np.append(turn.context, response.ids)
            kept = random.integers(len(history)) if random.random() < 0.2 else len(history)
            context = np.append(history[:kept], random.integers(1, 3, size=random.integers(1, 40)))
            later.append(dataclasses.replace(turn, context=context))
    assert list(turns.values()) == [3] * len(asked) * samples
    assert scheduler._blocks.num_free == capacity


@pytest.mark.parametrize("micro_tokens", [4096, 7])
@pytest.mark.parametrize("case", ["llama", "gemma2_soft_caps", "gpt_oss_sinks", "llama4_chunks", *tiny.HYBRIDS])
def test_a_reply_is_computed_in_one_pass_over_the_cache_as_the_stock_model_would(case, micro_tokens, form):
    stock, model, counted = tiny.model(case), wrap_causal_lm(tiny.model(case), 1.0, 256), []
    model.hf_model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counted.append(ids[0].numel()))
    config = Config(train=TrainConfig(micro_tokens=micro_tokens))
    (request,), reply = requests([50]), np.arange(40) % tiny.VOCABULARY
    with (
        BuiltinSampler(config, runs.CPU).serve(model, lambda: None) as generate,
        generate.open_decoder(Sampling(1, 64, frozenset()), Demand([50], 1, 114)) as decoder,
    ):
        context = request.prompt_ids
        for offset in (0, 43):
            counted.clear()
            decoder.add(Turn((0, 0), context, 3, (0,), offset))
            ((_, response),) = decoder.step() + decoder.step() + decoder.step()
            expected = tiny.stock_log_probs(stock, context, response.ids)
            assert response.log_probs == pytest.approx(expected.tolist(), abs=2e-5)
            context = np.concatenate([context, response.ids, reply]).astype(np.int32)
    assert counted == ([41, 1, 1] if micro_tokens > 41 else [7, 7, 7, 7, 7, 6, 1, 1])


@pytest.mark.parametrize("lookahead", [1, 8])
def test_a_hybrid_goes_on_from_the_state_at_its_stop_token_or_computes_it_again(lookahead, monkeypatch):
    monkeypatch.setattr(Cpu, "lookahead", lookahead)
    stock, model, counted = tiny.model("qwen3_5"), wrap_causal_lm(tiny.model("qwen3_5"), 1.0, 256), []
    model.hf_model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counted.append(ids[0].numel()))
    sampler = BuiltinSampler(Config(train=TrainConfig(micro_tokens=4096)), runs.CPU)
    with (
        sampler.serve(model, lambda: None) as generate,
        generate.open_decoder(Sampling(1, 200, frozenset(range(6))), Demand([50], 1, 250)) as decoder,
    ):
        context, prefills = requests([50])[0].prompt_ids, []
        for number in range(6):
            counted.clear()
            decoder.add(Turn((0, 0), context, 30, (number,)))
            ((_, response),) = next(filter(None, iter(decoder.step, None)))
            expected = tiny.stock_log_probs(stock, context, response.ids)
            assert response.log_probs == pytest.approx(expected.tolist(), abs=5e-5)
            prefills.append("whole" if counted[0] == len(context) else counted[0])
            history = np.append(context, response.ids)[:-1]
            if number == 4:  # The next turn finds its history rewritten.
                history[-1] ^= 1
            context = np.append(history, [23, 22, 21]).astype(np.int32)
    assert prefills == ["whole", 3, 3, 3, 3, "whole"]


def test_a_sample_has_the_same_random_numbers_however_they_are_asked_for():
    generator = np.random.default_rng([4, 2, 7])
    one_by_one = np.stack([generator.random(2, dtype=np.float32) for _ in range(200)])
    rng = SampleRng((4, 2, 7))
    assert (SampleRng((4, 2, 7), offset=33).uniforms(2, 5) == one_by_one[35:40]).all()
    for start, count in [(0, 1), (1, 16), (3, 16), (150, 50)]:
        assert (rng.uniforms(start, count) == one_by_one[start : start + count]).all()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("case", ["llama", "mamba"])
def test_a_model_that_has_diverged_is_not_sampled(case, temperature, form):
    model = wrap_causal_lm(tiny.model(case), 1.0, 128)
    model.hf_model.get_output_embeddings().weight.data[7, 0] = torch.nan
    with pytest.raises(RunError, match="logits are not finite"):
        sample(model, requests([5]), Sampling(2, 3, STOPS, temperature))


def test_a_sample_depends_on_its_key_and_not_on_its_neighbours():
    model, sampling, asked = wrap_causal_lm(tiny.model(), 1.0, 128), Sampling(4, 20, STOPS), requests()
    together = tokens(sample(model, asked, sampling))
    assert together == [tokens(sample(model, [request], sampling))[0] for request in asked]
    assert together[0] != tokens(sample(model, [Request(asked[0].prompt_ids, (1, 3))], sampling))[0]


def test_each_prompt_is_computed_once():
    model, counted = wrap_causal_lm(tiny.model(), 1.0, 128), []
    model.hf_model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counted.append(ids[0].numel()))
    (group,) = sample(model, requests([64]), Sampling(8, 10, STOPS))
    assert sum(counted) <= 1 + 64 + sum(len(response.ids) - 1 for response in group)  # 1 measures the cache


def test_whole_responses_follow_the_stock_models_distribution():
    stock, (request,) = tiny.model(vocab_size=5), requests([6], vocabulary=5)
    endings = [
        (*start, last) for n in range(3) for start in itertools.product(range(1, 5), repeat=n) for last in range(5)
    ]
    outcomes = [ids for ids in endings if ids[-1] == tiny.EOS or len(ids) == 3]
    due = {ids: tiny.stock_log_probs(stock, request.prompt_ids, ids, 1.3).sum().exp().item() for ids in outcomes}
    assert sum(due.values()) == pytest.approx(1, abs=1e-5)
    (group,) = tokens(sample(wrap_causal_lm(stock, 1.0, 16), [request], Sampling(8000, 3, STOPS, 1.3)))
    assert_drawn_from(collections.Counter(map(tuple, group)), due)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [0.16, 0.09, 0.04, 0.01]),
        ({"top_k": 2}, [0.4, 0.3, 0, 0]),
        ({"top_p": 0.8}, [0.4, 0.3, 0.2, 0]),
        ({"top_p": 0.8, "temperature": 0.5}, [0.16, 0.09, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0.4, 0.3, 0, 0]),
    ],
    ids=str,
)
def test_draws_follow_the_truncated_distribution(settings, weights, form):
    places, count = [700, 3, 255, 256], 8000  # in three buckets, the last of them short
    logits = torch.full((1, 701), -torch.inf)
    logits[0, places] = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    uniforms = np.concatenate([SampleRng((0, index)).uniforms(0, 1) for index in range(count)])
    rows = torch.zeros(count, dtype=torch.int64)
    drawn, _ = sample_tokens(logits, rows, torch.from_numpy(uniforms), Sampling(count, 1, STOPS, **settings))
    due = {place: weight / sum(weights) for place, weight in zip(places, weights, strict=True)}
    assert_drawn_from(collections.Counter(drawn.tolist()), due)


def test_a_rank_claims_a_prompt_only_when_it_has_room_and_the_tokens_are_the_same():
    model, sampling, asked = wrap_causal_lm(tiny.model(), 1.0, 128), Sampling(4, 20, STOPS), requests() * 3
    config, draw = Config(rollout=RolloutConfig(max_sequences=4), train=TrainConfig(micro_tokens=99)), itertools.count()
    with BuiltinSampler(config, runs.CPU).serve(model, lambda: None) as generate:
        slow, fast = (generate(asked, sampling, WorkQueue(len(asked), 2, draw.__next__)) for _ in range(2))
        first, rest = dict([next(slow)]), dict(fast)
        assert list(first) == [0] and sorted(rest) == list(range(1, len(asked))) and not list(slow)
    assert tokens([(first | rest)[index] for index in range(len(asked))]) == tokens(sample(model, asked, sampling))
