"""The Triton form with no GPU: its results in Triton's interpreter, and its code as compiled for real targets."""

import re

import numpy as np
import pytest
import torch

from tests.support import triton_cases as cases
from tests.support import triton_interpreter
from trainers.kernels import probes
from trainers.kernels.arguments import BUCKET, AdamTensors, AttentionWindow, TreeMask
from trainers.kernels.native import AdamFactors, Unsupported
from trainers.kernels.probes import AttentionShape, ConvolutionShape, ScanShape

pytest.importorskip("triton")

from tests.support.triton_compiler import TARGETS, Recorder, inspect_binary, kernel_names
from trainers.kernels.triton import walks
from trainers.kernels.triton.tiles import Tiling

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
in_both_dtypes = pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)  # The interpreter gets bf16 wrong.


def shape(heads=2, kv_heads=1, width=16, value_width=None, window=None, chunk=None, softcap=None, has_sinks=False):
    return AttentionShape(
        heads, kv_heads, width, value_width or width, AttentionWindow(window, chunk), softcap, has_sinks
    )


def demands(attention, vocabulary, softcap=None):
    """Return a trial and a shape for each operation that a model with these sizes asks for."""
    return [
        (probes.gated_silu, ()),
        (probes.rotate, (attention.heads, attention.width)),
        (probes.pack_attention, (attention,)),
        (probes.decode_attention, (attention,)),
        (probes.softmax, (vocabulary, softcap)),
        (probes.adamw, ()),
        (probes.convolve_step, (ConvolutionShape(3 * attention.width, 4, False, True),)),
        (probes.scan_step, (ScanShape(4, 2, attention.width, attention.width, True),)),
        (probes.grouped_product, (2 * attention.width, attention.width, False)),
    ]


def draws(vocabulary):
    return [(probes.draw, (vocabulary, *options)) for options in [(False, False), (False, True), (True, False)]]


@pytest.fixture(scope="module")
def interpret():
    with triton_interpreter.start() as process:
        yield lambda function, *arguments, **options: process.submit(function, *arguments, **options).result()


@in_both_dtypes
def test_every_kernel_passes_its_trial(interpret, dtype):
    launched = set()
    for trial, sizes in demands(shape(4, 2), 4096) + (draws(4096) if dtype == FP32 else []):
        difference, names = interpret(cases.launched_by, cases.difference, trial, dtype, *sizes)
        assert difference is None, trial.__name__
        launched |= names
    assert kernel_names() - launched == (set() if dtype == FP32 else {"bucket_kernel", "pick_kernel"})  # fp32 logits


ATTENTION = {
    "group of 1, width 80": shape(2, 2, 80),
    "group of 3, window, soft cap": shape(3, 1, 8, window=4096, softcap=1.5),
    "group of 7, chunks, sinks": shape(7, 1, chunk=13, has_sinks=True),
    "narrow values, window of 1, sinks": shape(1, 1, 48, 24, window=1, has_sinks=True),
    "wide values": shape(1, 1, 24, 256),
}


@in_both_dtypes
@pytest.mark.parametrize("trial", [probes.pack_attention, probes.decode_attention])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_at_odd_shapes(interpret, case, trial, dtype):
    assert interpret(cases.difference, trial, dtype, ATTENTION[case]) is None


@in_both_dtypes
@pytest.mark.parametrize(
    ("trial", "sizes"),
    [
        (probes.rotate, (7, 80)),
        (probes.convolve_step, (ConvolutionShape(1030, 3, True, False),)),
        (probes.scan_step, (ScanShape(3, 1, 12, 40, False),)),
        (probes.grouped_product, (70, 130, True)),
        (probes.rotate, (11, 256)),
        (probes.softmax, (5003, 4.0)),
        (probes.softmax, (24, None)),
        (cases.softmax_of_impossible_tokens, (1, 4104)),
        (cases.gate_of_views, (1,)),
        (cases.gate_of_views, (2048,)),
        (cases.adamw_of_views, (1025,)),
        (cases.decode_beside_stale_slots, (shape(),)),
        (cases.long_decode, (shape(38, 2), (70,), 3)),  # One row, whose groups each fill two tiles.
        (cases.long_decode, (shape(), (0, 128, 129, 1500), 48)),
        (cases.long_decode, (shape(), (4500,), 256)),
        (cases.long_decode, (shape(window=300, has_sinks=True), (298, 300, 1000), 32)),
        (cases.long_decode, (shape(chunk=200, softcap=2.0), (199, 200, 990), 32)),
    ],
)
def test_fault_prone_inputs(interpret, trial, sizes, dtype):
    assert interpret(cases.difference, trial, dtype, *sizes) is None


GROUPS = ((270, 300, 1, 170), (5, 140))  # Tiles of every size meet blocks that are whole, masked and skipped.


@pytest.mark.parametrize(
    ("dtype", "shared_memory", "attention", "groups"),
    [
        (FP16, 227 * 1024, shape(1, 1, 128), GROUPS),
        (FP16, 64 * 1024, shape(1, 1, 128, window=300), GROUPS),
        (FP16, 227 * 1024, shape(1, 1, chunk=400, softcap=2.0), GROUPS),
        (FP32, 227 * 1024, shape(1, 1), ((70, 100, 1, 70), (5, 40))),
        (FP16, 227 * 1024, shape(1, 1), ((128, 128, 128),)),  # It ends with a whole tile.
        (FP32, 227 * 1024, shape(has_sinks=True), ((0, 1),)),
    ],
)
def test_trees_of_many_blocks(interpret, dtype, shared_memory, attention, groups):
    assert interpret(cases.difference, cases.large_pack, dtype, attention, groups, shared_memory=shared_memory) is None


@pytest.mark.parametrize("reach", [AttentionWindow(), AttentionWindow(sliding=300), AttentionWindow(chunk=400)])
@pytest.mark.parametrize("make", [walks.over_keys, walks.over_queries])
def test_walks_visit_what_is_read_and_skip_the_mask_where_all_is(make, reach):
    tree = cases.forest(*GROUPS)
    mask = TreeMask(tree, cases.CPU)
    ends, positions, first = mask.bounds(reach).numpy()
    key = np.arange(len(ends))
    query = key[:, None]
    reads = (key <= query) & (query < ends) & (positions >= first[:, None])
    reads = reads if make is walks.over_keys else reads.T
    held, step = 64, 32
    walk = make(mask, reach, Tiling(held, step, 4, 1))

    visits = np.zeros(reads.shape, dtype=int)
    unmasked = np.zeros(reads.shape, dtype=bool)
    for start, first_run, first_masked, end in walk.tiles.tolist():
        for run in range(first_run, end):
            low, high = (walk.runs[run] * step).tolist()
            visits[start : start + held, low:high] += 1
            unmasked[start : start + held, low:high] = run < first_masked
            assert high <= len(ends) or run >= first_masked
    assert (visits[reads] == 1).all()
    assert reads[unmasked].all()

    whole = len(ends) // held * held
    blocks = reads[:whole, :whole].reshape(-1, held, whole // step, step)
    corners = np.s_[:whole:held, :whole:step]
    assert (unmasked[corners] == blocks.all((1, 3))).all()
    assert visits[corners].sum() <= 1.1 * blocks.any((1, 3)).sum()  # A block's extremes may come from two branches.


@pytest.mark.parametrize(
    ("dtype", "attention", "lengths"),
    [
        (FP16, shape(4, 2), [probes.TOKENS]),
        (FP32, shape(1), []),
        (FP16, shape(1, window=5), []),
        (FP16, shape(1, chunk=5), []),
        (FP16, shape(1, softcap=1.0), []),
        (FP16, shape(1, has_sinks=True), []),
        (FP16, shape(1, value_width=32), []),
    ],
)
def test_only_a_plain_chain_goes_to_torchs_flash_kernel(interpret, dtype, attention, lengths):
    assert interpret(cases.difference_with_flash_kernel, probes.pack_attention, dtype, attention) == (None, lengths)


@pytest.mark.parametrize(
    ("trial", "sizes"),
    [*draws(5003), *draws(24), (cases.draw_at_the_edges, (1000, 0.0)), (cases.draw_at_the_edges, (1000, 0.7))],
)
def test_draws_the_portable_forms_tokens(interpret, trial, sizes):
    assert interpret(cases.difference, trial, FP32, *sizes) is None


@pytest.mark.parametrize("scan_error", [-1e-3, 1e-3])
def test_a_scans_rounding_never_draws_a_token_without_weight(interpret, scan_error):
    allowed = [BUCKET + 7, BUCKET + 20, 2 * BUCKET + 3]
    logits = torch.zeros(2, 3 * BUCKET + 50)
    logits[:, allowed] = 1.0
    uniforms = torch.tensor([[0, 0], [cases.LAST_UNIFORM, cases.LAST_UNIFORM]])
    tokens, _ = interpret(cases.draw, logits, uniforms, 1.0, torch.ones(2), scan_error)
    assert tokens.tolist() == [allowed[0], allowed[-1]]


@pytest.mark.parametrize(("temperature", "floors"), [(0.0, None), (1.0, None), (1.0, torch.full((5,), torch.nan))])
def test_logits_that_are_not_finite_give_a_valid_token_and_nan(interpret, temperature, floors):
    logits = torch.zeros(5, 600)
    logits[0, 599] = logits[1] = logits[2, BUCKET : 2 * BUCKET] = torch.nan
    logits[3, 300] = torch.inf
    logits[4] = -torch.inf
    tokens, log_probs = interpret(cases.draw, logits, torch.full((5, 2), 0.9), temperature, floors)
    assert ((tokens >= 0) & (tokens < 600)).all()
    assert log_probs.isnan().all()


def test_a_nan_logit_reaches_the_statistics_and_the_gradient(interpret):
    raw = torch.zeros(2, 3000)
    raw[0, 7] = torch.nan
    statistics, grad = interpret(cases.softmax_of, raw)
    assert statistics.isnan().tolist() == [[True, False]] * 2
    assert grad.isnan().nonzero().tolist() == [[0, 7]]


def test_a_whole_model_samples_and_learns_as_on_the_portable_form(interpret):
    got, launched = interpret(cases.launched_by, cases.whole_model, "qwen3", "native")
    due = interpret(cases.whole_model, "qwen3", "portable")
    assert launched == kernel_names() - {"convolve_step_kernel", "scan_step_kernel", "grouped_product_kernel"}
    torch.testing.assert_close(got, due, atol=1e-4, rtol=1e-4)


QWEN3_8B = shape(32, 8, 128)
QWEN3_VOCABULARY = 151936


@pytest.fixture(scope="module")
def compiler_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


def after_trials(target, dtype, attention, vocabulary=QWEN3_VOCABULARY, softcap=None):
    form = Recorder(target)
    for trial, sizes in demands(attention, vocabulary, softcap):
        form.run_trial(trial, dtype, *sizes)
    for trial, sizes in draws(vocabulary):
        form.run_trial(trial, FP32, *sizes)
    return form


def compile_all(form):
    compiled = [form.compile(version) for version in form.launches]
    assert {kernel.name for kernel in compiled} == kernel_names()
    for kernel in compiled:
        assert kernel.metadata.shared <= form.target.shared_memory, kernel.name
    return compiled


@pytest.mark.usefixtures("compiler_cache")
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_and_fits(target):
    compile_all(after_trials(target, BF16, QWEN3_8B))


@pytest.mark.usefixtures("compiler_cache")
def test_on_an_h100_nothing_spills_and_loads_are_vectors(tmp_path):
    for kernel in compile_all(after_trials("sm_90", BF16, QWEN3_8B)):
        code = kernel.asm["ptx"]
        assert " STACK:0 " in inspect_binary(kernel, tmp_path, "--dump-resource-usage"), kernel.name
        if kernel.name in ("forward_kernel", "query_grad_kernel", "key_grad_kernel", "split_kernel"):
            assert re.search(r"cp\.async\.cg.*0x10", code), kernel.name  # 16 bytes at once, ahead of their use
            assert not re.search(r"ld\.global\.b16", code), kernel.name
        elif kernel.name not in ("adamw_kernel", "pick_kernel", "grouped_product_kernel"):
            assert "ld.global.v4" in code, kernel.name


@pytest.mark.usefixtures("compiler_cache")
def test_on_an_h100_the_tensor_cores_do_not_wait_after_each_instruction(tmp_path):
    form = Recorder("sm_90")
    form.run_trial(probes.pack_attention, BF16, QWEN3_8B)
    for version in form.launches:
        code = inspect_binary(form.compile(version), tmp_path, "--dump-sass")
        assert 0 < code.count("WARPGROUP.DEPBAR") < code.count("HGMMA") / 2, version.name


@pytest.mark.slow
@pytest.mark.usefixtures("compiler_cache")
def test_amds_versions_for_large_tensors_compile(monkeypatch):
    """Triton compiles again on AMD's GPUs when a tensor's storage passes 2 GiB, which no trial can afford."""
    usual = after_trials("gfx942", BF16, QWEN3_8B)
    monkeypatch.setattr(type(usual.backend), "is_within_2gb", staticmethod(lambda tensor: False))
    large = after_trials("gfx942", BF16, QWEN3_8B)
    assert set(large.launches) != set(usual.launches)
    compile_all(large)


@pytest.mark.slow
@pytest.mark.usefixtures("compiler_cache")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize(
    "attention",
    [
        shape(64, 8, 64, has_sinks=True),
        shape(7, 1, 80),
        QWEN3_8B,
        shape(16, 16, 192, 128),
        shape(8, 4, 256, softcap=50),
    ],
    ids=lambda attention: str(attention.width),
)
def test_other_shapes_compile_and_fit(target, dtype, attention):
    compiled = compile_all(after_trials(target, dtype, attention, 50257, attention.softcap))
    if dtype == FP32:
        assert not any(re.search(r"\.tf32|_xf32", one.asm.get("ptx") or one.asm["amdgcn"]) for one in compiled)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_no_later_call_needs_another_compilation(target, dtype):
    attention = shape(4, 2, 64, window=4096, has_sinks=True)
    form = after_trials(target, dtype, attention, 1000)
    compiled = set(form.launches)
    form.launches.clear()
    for size in (1, 16, 33, 256):
        form.run_trial(cases.gate_of_views, dtype, size)
        form.run_trial(cases.large_pack, dtype, attention, ((0, size),))
        form.run_trial(cases.long_decode, dtype, attention._replace(window=AttentionWindow(size)), (0,) * size, size)
        form.run_trial(cases.softmax_of_impossible_tokens, dtype, size, size)
        for trial, sizes in demands(attention, 1000)[-3:]:
            form.run_trial(trial, dtype, *sizes)
        states = torch.empty(size, 4, 64, dtype=dtype, device="meta")
        form.rotate(cases.unaligned(states), states[:, 0], states[:, 1])
        logits = torch.empty(size, 1000, device="meta")
        rows = cases.unaligned(torch.empty(size, dtype=torch.int64, device="meta"))
        form.draw(logits, rows, cases.unaligned(logits[:, :2]), 1, cases.unaligned(logits[:, 0]))
    for count in (1, 16, 2**31 + 5):
        master = torch.empty(count + 1, device="meta")[1:]
        tensors = AdamTensors(master, master, master, master, None, master.to(dtype))
        form.adamw_step(tensors, AdamFactors(1, 0.1, 0.1, 1, 0, 1.0, 0))
    assert {version.name for version in form.launches} == kernel_names()
    assert [version.name for version in set(form.launches) - compiled] == []


@pytest.mark.parametrize("trial", [probes.pack_attention, probes.decode_attention])
def test_heads_wider_than_256_are_refused(trial):
    with pytest.raises(Unsupported, match="wider than 256"):
        Recorder("sm_90").run_trial(trial, BF16, shape(width=128, value_width=320))
