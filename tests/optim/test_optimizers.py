"""Muon and users' optimizers in one process, against plain torch on a stock model."""

import dataclasses

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import modules, optimizers, runs, tiny
from trainers.config.errors import ConfigError
from trainers.config.groups import CONF_DIR
from trainers.config.stored import from_dict, to_dict
from trainers.data.sample import Sample
from trainers.distributed.peers import Peers
from trainers.engines.base import ACTOR, Role, Update
from trainers.engines.ddp import DDPEngine
from trainers.models.causal_lm import CausalLM
from trainers.models.critic import Critic
from trainers.models.fast_path import wrap_causal_lm
from trainers.models.user_module import UserModule
from trainers.optim import muon
from trainers.optim.base import ParamGroup, ParamKind
from trainers.optim.choice import choose_optimizer
from trainers.planning import fit, memory
from trainers.planning.run_setup import RunSetup
from trainers.planning.shape import find_shape

TOKENS = np.random.default_rng(0).integers(5, tiny.VOCABULARY, size=(3, 48))  # One sequence for each step.
RATES = (0.01, 0.02, 0.005)
SGD = ["optim._target_=torch.optim.SGD", "optim.options.momentum=0.9"]
NO_EPS = "optim.eps=null"


def spec_for(*overrides):
    return choose_optimizer(runs.job(*overrides).config, runs.CPU)


def trained_by_engine(*overrides):
    config = runs.job("train.precision=fp32", "optim.weight_decay=0.1", "optim.max_grad_norm=0.5", *overrides).config
    role = Role(lambda: wrap_causal_lm(tiny.model(), 1.0, 64), trainable=True)
    engine = DDPEngine(config, runs.CPU, Peers(), {ACTOR: role})
    for tokens, lr in zip(TOKENS, RATES, strict=True):
        sample = Sample(tokens[:1], tokens[1:], np.ones(len(tokens) - 1, dtype=bool))
        engine.update(Update([sample], lambda output, _: (-output.log_probs.mean(), {})), lr)
    return dict(engine.weights(ACTOR))


def trained_by_torch(make_optimizers):
    """`make_optimizers` takes the layers' matrices, and the groups of all other parameters."""
    model = tiny.model()
    named = dict(model.named_parameters())
    hidden = [parameter for name, parameter in named.items() if "_proj" in name]
    tables = [parameter for name, parameter in named.items() if "embed" in name or "lm_head" in name]
    norms = [parameter for name, parameter in named.items() if "norm" in name]
    others = [{"params": tables, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
    made = make_optimizers({"params": hidden, "weight_decay": 0.1}, others)
    for tokens, lr in zip(torch.from_numpy(TOKENS), RATES, strict=True):
        model.zero_grad()
        model(input_ids=tokens[None], labels=tokens[None]).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        for optimizer in made:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
    return {name: parameter.detach() for name, parameter in named.items()}


def distances(actual, expected):
    """Return how far apart each pair of weights is, as a fraction of how far training has moved it."""
    initial = dict(tiny.model().named_parameters())
    return [
        ((actual[name] - weight).norm() / (weight - initial[name]).norm()).item() for name, weight in expected.items()
    ]


@pytest.mark.parametrize(
    ("words", "make"),
    [
        (SGD, lambda groups: torch.optim.SGD(groups, momentum=0.9)),
        (["optim._target_=torch.optim.Adafactor"], torch.optim.Adafactor),
        (
            ["optim._target_=torch.optim.NAdam", "optim.betas=[0.5,0.6]", "optim.eps=1e-3"],
            lambda groups: torch.optim.NAdam(groups, betas=(0.5, 0.6), eps=1e-3),
        ),
    ],
    ids=["SGD", "Adafactor", "NAdam"],
)
def test_a_torch_optimizer_steps_as_in_a_plain_loop(words, make):
    expected = trained_by_torch(lambda hidden, others: [make([hidden, *others])])
    assert max(distances(trained_by_engine(*words), expected)) < 1e-3


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], {"betas": (0.5, 0.6), "eps": 0.1}),
        (["optim.betas=[0.9,0.999]", "optim.eps=1e-8"], {"betas": (0.9, 0.999), "eps": 1e-8}),
        (["optim.betas.0=0.9"], {"betas": (0.9, 0.999), "eps": 0.1}),
    ],
)
def test_a_class_keeps_its_betas_and_eps_unless_they_are_typed(words, expected):
    config = from_dict(to_dict(runs.job(optimizers.target("Sluggish"), *words).config))  # As a worker gets it.
    optimizer = choose_optimizer(config, runs.CPU).build([ParamGroup(ParamKind.MATRIX, [torch.ones(2, 2)])], None)
    assert {name: optimizer._optimizer.defaults[name] for name in expected} == expected


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5, "nesterov": False, "ns_steps": 3}])
def test_muon_is_torchs_on_hidden_matrices_and_adamw_on_the_rest(options, monkeypatch):
    def make(hidden, others):
        on_hidden = torch.optim.Muon([hidden], adjust_lr_fn="match_rms_adamw", **options)
        return [on_hidden, torch.optim.AdamW(others, eps=1e-3)]

    actual = trained_by_engine("optim=muon", "optim.eps=1e-3", *(f"optim.options.{k}={v}" for k, v in options.items()))
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # Then torch's orthogonalizes in fp32 too.
    assert max(distances(actual, trained_by_torch(make))) < 1e-3


def test_muon_in_bf16_is_torchs_as_it_is():
    ours, theirs = torch.zeros(48, 32), torch.zeros(48, 32, requires_grad=True)
    ours.grad = torch.randn(48, 32, generator=torch.Generator().manual_seed(0))
    theirs.grad = ours.grad.clone()
    torch.optim.Muon([theirs], lr=1.0, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    spec = spec_for("optim=muon", "train.precision=bf16")
    optimizer = spec.build(
        [ParamGroup(ParamKind.HIDDEN, [ours])], lambda function: ours.grad.copy_(function(ours.grad))
    )
    optimizer.step(1.0, grad_factor=1.0, copies={})
    torch.testing.assert_close(ours, theirs.detach())


def test_each_of_a_stack_of_experts_is_orthogonalized_on_its_own():
    stack = torch.randn(3, 12, 8, generator=torch.Generator().manual_seed(0))
    stack[1] *= 100
    stack[2] = 0  # No token has chosen this expert.
    result = muon.orthogonalize(stack, steps=5)
    singular_values = torch.linalg.svdvals(result[:2])
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3 and not result[2].any()
    torch.testing.assert_close(result[0], muon.orthogonalize(stack[0], steps=5), atol=1e-5, rtol=0)


def hidden_names(model):
    kinds = spec_for("optim=muon").classify(model)
    return {name for name, kind in kinds.items() if kind is ParamKind.HIDDEN}


@pytest.mark.parametrize(
    ("family", "sizes", "expected"),
    [
        ("gpt2", {}, "attn.c_attn.weight attn.c_proj.weight mlp.c_fc.weight mlp.c_proj.weight"),
        (
            "gpt_oss",  # Its experts' biases have two dimensions.
            {"num_local_experts": 4, "num_key_value_heads": 2, "intermediate_size": 16},
            "self_attn.q_proj.weight self_attn.k_proj.weight self_attn.v_proj.weight self_attn.o_proj.weight "
            "mlp.router.weight mlp.experts.gate_up_proj mlp.experts.down_proj",
        ),
    ],
)
def test_muon_finds_the_hidden_matrices_of_a_family(family, sizes, expected):
    sizes = sizes | {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = CausalLM(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, tie_word_embeddings=False, **sizes)))
    assert {name.partition(".0.")[2] for name in hidden_names(model)} == set(expected.split())
    assert hidden_names(Critic(model)) == hidden_names(model)


def test_muon_takes_a_modules_last_matrix_for_its_head_however_it_is_sharded():
    for blocks in ((), ["Block"]):
        model = UserModule(modules.Stack(depth=2), torch.device("cpu"), blocks=blocks)
        assert hidden_names(model) == {"first.weight", "blocks.0.weight"}


RESUMED = {
    "Muon with LoRA in fp16": ["optim=muon", "model.lora.rank=2", "train.precision=fp16"],
    "Adafactor in bf16": ["optim._target_=torch.optim.Adafactor", NO_EPS, "train.precision=bf16"],
    "state of every form": [optimizers.target("Kitchen"), NO_EPS],
}


@pytest.mark.parametrize("case", RESUMED)
def test_a_run_resumes_exactly(case, sft, tmp_path):
    runs.assert_resumes(tmp_path, *sft, *RESUMED[case])
    assert {path.suffix for path in (tmp_path / "whole/checkpoints").rglob("*.*")} == {".safetensors", ".json"}


def test_offload_leaves_nested_state_as_it_is(small, tmp_path):
    words = [*small, "algo=ppo", optimizers.target("Kitchen"), NO_EPS]
    offloaded = runs.here(tmp_path / "offloaded", *words, "rollout.offload=true")
    runs.assert_same(offloaded, runs.here(tmp_path / "plain", *words), tolerance=0)


def test_a_resume_with_another_optimizer_is_refused(sft, tmp_path):
    runs.here(tmp_path, *sft, NO_EPS, *SGD, "train.steps=1")
    others = {
        "optim.name was 'custom', and is 'muon'": ["optim=muon"],
        "optim._target_ was 'torch.optim.SGD'": [*SGD, "optim._target_=torch.optim.RMSprop"],
        "optim.options.momentum was 0.9": [*SGD, "optim.options.momentum=0"],
    }
    for message, words in others.items():
        with pytest.raises(ConfigError, match=message):
            runs.here(tmp_path, *sft, NO_EPS, *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optim=custom", "needs a class"),
        ("optim._target_=SGD", "it must be a class"),
        ("optim=muon optim._target_=torch.optim.SGD", "no effect without optim=custom"),
        ("optim.options.momentum=0.9", "no effect without optim=muon or an optim._target_"),
        ("optim=muon optim.options.momentun=0.9", "has no optim.options.momentun. It has momentum"),
        ("optim=muon optim.options.momentum=1", "from 0 to below 1"),
        ("optim=muon optim.options.ns_steps=0.5", "a whole number above 0"),
        ("optim=muon optim.options.nesterov=maybe", "true or false"),
        ("optim._target_=torch.optim.Sgd", "no class or function `Sgd`"),
        ("optim._target_=torch.optim.SGD optim.betas=[0.8,0.9]", "optim.betas has no effect with"),
        ("optim._target_=torch.optim.SGD optim.eps=1e-8", "optim.eps has no effect with"),
        ("optim._target_=torch.optim.SGD optim.options.momentun=0.9", "has no optim.options.momentun. It takes lr"),
        ("optim._target_=torch.optim.SGD optim.options.momentum=-1", "Invalid momentum value"),
        ("optim._target_=torch.optim.SGD optim.options.lr=1", "Set optim.lr alone"),
        ("optim._target_=torch.optim.Rprop optim.weight_decay=0.1", "optim.weight_decay has no effect with"),
        ("optim._target_=torch.optim.LBFGS", "needs a closure"),
        ("optim._target_=torch.optim.SparseAdam", "does not support dense gradients"),
        ("optim._target_=torch.optim.Adafactor engine=zero1", "may need whole parameters, and engine=zero1"),
        ("OWN:Lion engine=mesh", "add optim.needs.whole_parameters=false"),
        ("optim.needs.whole_parameters=false OWN:Normalized", "does not treat each element on its own"),
        ("optim._target_=torch.optim.Adafactor optim.needs.whole_parameters=false", "does not treat each element"),
        ("optim._target_=bitsandbytes.optim.Adam8bit optim.needs.whole_parameters=false", "with its state in fp32"),
        ("optim._target_=torch.optim.Rprop optim.schedule=cosine", "does not read `lr` from its param_groups"),
        ("optim._target_=torch.optim.Rprop optim.warmup=2", "does not read `lr` from its param_groups"),
        ("OWN:Forgetful", "takes other steps once it is saved and restored"),
        ("OWN:Aliasing", "clone any gradient that it keeps"),
        ("OWN:Unstorable", "its state holds a Generator"),
    ],
)
def test_a_mistake_is_refused_without_a_model(words, message):
    with pytest.raises(ConfigError, match=message):
        spec_for(*(word.replace("OWN:", optimizers.target("")) for word in words.split()))


@pytest.mark.parametrize("name", "SGD ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop".split())  # noqa: SIM905
def test_torchs_elementwise_optimizers_pass_the_trial_on_shards(name):
    before = torch.get_rng_state()
    assert not spec_for(f"optim._target_=torch.optim.{name}", "engine=zero2").config.optim.needs_whole_parameters
    assert torch.equal(torch.get_rng_state(), before)


def test_scalars_that_were_saved_from_the_host_return_to_the_masters_device():
    spec = spec_for("optim._target_=torch.optim.ASGD")
    master = torch.ones(2, 2)
    master.grad = torch.ones(2, 2)
    optimizer = spec.build([ParamGroup(ParamKind.MATRIX, [master])], None)
    optimizer.step(0.1, grad_factor=1.0, copies={})
    state = spec.deserialize(spec.serialize(optimizer.state[master]), torch.device("meta"))
    assert all(state[key].is_meta for key in ("step", "eta", "mu", "ax"))  # Its foreach kernels want them there.


def test_auto_shards_only_what_is_known_to_allow_it(model_folder):
    def chosen(*words):
        config = runs.job("algo=sft", f"model.path={model_folder}", *words).config
        load = RunSetup(config, find_shape(config.model, may_ask_hub=False), 64, 2, "fp32", capacity=1)
        _, warning = fit.choose_engine(load)
        return config.engine.name, "zero3" in fit.remedies(config) or "zero3" in warning

    assert chosen("optim._target_=torch.optim.Adafactor") == ("ddp", False)
    assert chosen(optimizers.target("Lion")) == ("ddp", False)
    assert chosen(*SGD)[0] == chosen("optim=muon")[0] == chosen()[0]


def test_the_estimate_counts_the_declared_state():
    def state_bytes(*words):
        config = runs.job(
            "algo=pretrain", "model=llama_7b", "data=file", "data.train=rows", "engine=ddp", *words
        ).config
        shape = find_shape(config.model, may_ask_hub=False)
        return memory.estimate(RunSetup(config, shape, 64, 1, "fp32", capacity=1), config.engine).state

    in_layers = 32 * (4 * 4096**2 + 3 * 4096 * 11008)
    assert state_bytes() - state_bytes("optim=muon") == pytest.approx(4 * in_layers, rel=1e-3)
    assert state_bytes(*SGD) - state_bytes(*SGD, "optim.needs.state_bytes=4") == pytest.approx(4 * in_layers, rel=1e-3)


def test_a_stored_job_that_has_only_the_name_gets_the_needs_of_its_file():
    declared = yaml.safe_load((CONF_DIR / "optim/adamw_8bit.yaml").read_text())["needs"]
    stored = to_dict(runs.job("optim=adamw_8bit").config)
    for key in ("needs", "_target_", "options"):
        del stored["optim"][key]
    assert dataclasses.asdict(from_dict(stored).optim.needs) == declared | {"whole_parameters": None}
