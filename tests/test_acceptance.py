"""`doctor --acceptance`: its flag, its runner, and that its checks can fail."""

import json
import logging
import os
import shlex

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import save_file

from tests.support import runs, tiny, warm
from trainers import kernels
from trainers.acceptance import command, part, shapes, training
from trainers.acceptance.outcome import FAILED, PASSED, SKIPPED, Machine, Outcome, log_file, outcome_file
from trainers.acceptance.runner import Part, run_parts
from trainers.commands import doctor
from trainers.config.errors import ConfigError, RunError
from trainers.config.loading import arguments
from trainers.config.loading.usage import usage
from trainers.kernels import conformance, dispatch
from trainers.kernels.native import Unsupported
from trainers.kernels.portable import PortableBackend
from trainers.planning.shape import Shape


@pytest.mark.parametrize("words", [["doctor", "--acceptance", "hw=cpu"], ["--acceptance", "doctor", "hw=cpu"]])
def test_the_flag_goes_anywhere_and_never_reaches_hydra(words):
    typed = arguments.parse(words)
    assert typed.is_acceptance and typed.flags == []
    assert typed.overrides == ["command=doctor", "hw=cpu", "launcher=local"]
    assert not arguments.parse(["doctor"]).is_acceptance
    assert "--acceptance" in usage(["--help"])


@pytest.mark.parametrize("words", [[], ["train"], ["preview", "hw=cpu"], ["doctor", "-m"], ["train", "doctor"]])
def test_the_flag_is_refused_with_another_command(words):
    with pytest.raises(ConfigError, match="--acceptance goes only with `doctor`"):
        arguments.parse([*words, "--acceptance"])


@pytest.mark.parametrize(
    ("word", "message"), [("engine=zero3", "engine has no effect"), ("launcher=slurm", "Run it on a node")]
)
def test_a_setting_that_it_would_ignore_is_refused(word, message):
    with pytest.raises(ConfigError, match=message):
        command.run(runs.job("doctor", word), ["command=doctor", word])


def answering(folder, status, summary):
    """Return a script that leaves this outcome."""
    text = json.dumps({"status": status, "summary": summary, "figures": {"rate": 2}})
    return f"echo {shlex.quote(text)} > {shlex.quote(str(outcome_file(folder)))}"


def test_the_runner_goes_on_after_parts_that_fail_crash_and_hang(tmp_path, capsys):
    report = tmp_path / "acceptance.json"
    scripts = {
        "wrong": answering(tmp_path / "wrong", FAILED, "It is off by 3."),
        "crash": "ulimit -c 0; kill -SEGV $$",
        "early": "echo no driver >&2; exit 3",
        "silent": "true",
        "hang": f"setsid sleep 600 & echo $! > {tmp_path}/pid; wait",
        "absent": answering(tmp_path / "absent", SKIPPED, "It is not installed."),
        "good": f"cp {report} {tmp_path}/meanwhile.json; {answering(tmp_path / 'good', PASSED, 'Fine.')}",
    }
    parts = [Part(name, script, tmp_path / name, 2 if name == "hang" else 60) for name, script in scripts.items()]
    with pytest.raises(RunError, match=r"failed in: wrong, crash, early, silent, hang\.$"):
        run_parts(parts, os.environ, report, {"vendor": "cpu"})

    written = json.loads(report.read_text())
    assert (written["status"], written["vendor"]) == (FAILED, "cpu")
    assert [one["status"] for one in written["parts"].values()] == [*[FAILED] * 5, SKIPPED, PASSED]
    assert written["parts"]["good"]["figures"] == {"rate": 2}
    meanwhile = json.loads((tmp_path / "meanwhile.json").read_text())
    assert meanwhile["status"] == "running"
    assert meanwhile["parts"] == written["parts"] | {"good": {"status": "not run"}}
    ending = capsys.readouterr().out.partition("1 passed, 5 failed, 1 skipped")[2]
    for words in ("absent: It is not installed", "off by 3", "Segmentation fault", "3. no driver", "after 2 s"):
        assert words in ending
    sleeper = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == psutil.STATUS_ZOMBIE


def test_a_skip_is_no_failure(tmp_path):
    skipped = Part("absent", answering(tmp_path, SKIPPED, "It is not installed."), tmp_path, 60)
    run_parts([skipped], os.environ, tmp_path / "acceptance.json", {})
    assert json.loads((tmp_path / "acceptance.json").read_text())["status"] == PASSED


def test_zero_is_skipped_without_deepspeed(tmp_path, monkeypatch):
    monkeypatch.setattr(training.importlib.util, "find_spec", lambda name: None)
    machine = Machine(runs.job("doctor").config, [], tmp_path)
    assert training.agree(machine, "zero2") == Outcome(SKIPPED, "DeepSpeed is not installed.")


def test_a_ranks_notice_of_a_fallback_fails_the_part(tmp_path, monkeypatch, caplog):
    def no_compiler(device, dtype):
        raise Unsupported("there is no compiler")

    outcome = Outcome(PASSED, "Fine.", {"rate": 2})
    log_file(tmp_path).write_text("Loading...\n")
    assert part.without_fallbacks(outcome, tmp_path) == outcome

    monkeypatch.setattr(dispatch, "native_backend", no_compiler)
    monkeypatch.setattr(dispatch, "_state", dispatch._state)  # so that it is put back
    with caplog.at_level(logging.WARNING):
        kernels.start("auto", runs.CPU.torch_device)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "rank-1.log").write_text(caplog.text)
    failed = part.without_fallbacks(outcome, tmp_path)
    assert failed.status == FAILED and "there is no compiler" in failed.summary and failed.figures == {"rate": 2}


def fake_run(folder, weight, response):
    for name in ("final", "rollouts"):
        (folder / name).mkdir(parents=True)
    save_file({"weight": np.full(4, weight, dtype=np.float32)}, folder / "final" / "model.safetensors")
    tiny.write_rows(folder / "rollouts" / "step-1.jsonl", [{"response_ids": response}])
    return folder


@pytest.mark.parametrize(
    ("start", "weight", "response", "status"),
    [
        (0.9, 1.00001, [1], PASSED),
        (0.9, 1.0005, [1], FAILED),  # It is near the weights, and far for their change.
        (0.9, float("nan"), [1], FAILED),
        (0.9, 1.0, [2], FAILED),
        (1.0, 1.0, [1], FAILED),  # Runs that train nothing agree too.
    ],
)
def test_runs_agree_only_with_the_same_samples_and_the_same_change(start, weight, response, status, tmp_path):
    run, reference = fake_run(tmp_path / "run", weight, response), fake_run(tmp_path / "reference", 1.0, [1])
    model = fake_run(tmp_path / "start", start, []) / "final"
    assert training.compare(run, reference, model, training.TOLERANCE, "Here").status == status


def test_the_audit_names_each_wrong_or_missing_kernel(monkeypatch):
    class Faulty(PortableBackend):
        def gated_silu(self, gate, up):
            return super().gated_silu(gate, up) * 1.01

        def rms_norm(self, hidden, weight, eps):
            if len(weight) % 2:
                raise Unsupported("the width is odd")
            return super().rms_norm(hidden, weight, eps)

    models = [Shape.of(tiny.model().config.to_dict())]
    monkeypatch.setattr(dispatch, "native_backend", lambda device, dtype: Faulty())
    wrong, missing = conformance.check_native_kernels(models, [torch.float32], runs.CPU.torch_device).failures
    assert wrong.startswith("gated_silu") and "differ by 0.01" in wrong
    assert missing.startswith("rms_norm(1001,)") and "the width is odd" in missing
    monkeypatch.setattr(dispatch, "native_backend", lambda device, dtype: None)
    assert conformance.check_native_kernels(models, [torch.float32], runs.CPU.torch_device) is None


@pytest.mark.parametrize(("model", "billions"), [("Qwen3-0.6B", 0.596), ("Qwen3-8B", 8.191), ("SmolLM2-135M", 0.135)])
def test_the_shapes_have_the_real_models_sizes(model, billions):
    assert shapes.shape_of(model).parameters / 1e9 == pytest.approx(billions, abs=1e-3)


def test_doctor_finds_a_bitsandbytes_that_imports_and_does_not_work(monkeypatch):
    import bitsandbytes

    def unloaded(*_, **__):
        raise RuntimeError("The native library failed to load.")

    assert doctor._check_bitsandbytes(runs.CPU) == []
    monkeypatch.setattr(bitsandbytes.functional, "optimizer_update_8bit_blockwise", lambda *_, **__: None)
    monkeypatch.setattr(bitsandbytes.functional, "quantize_4bit", unloaded)
    step, nf4 = doctor._check_bitsandbytes(runs.CPU)
    assert "8-bit optimizer step is off by 100%" in step and "nf4 fails with RuntimeError" in nf4


@pytest.mark.launch
def test_doctor_needs_none_of_the_libraries_that_it_looks_for(tmp_path):
    missing = [name for name in (*doctor.NEEDED, *doctor.OPTIONAL) if name != "torch"]
    for name in missing:
        (tmp_path / f"{name.replace('-', '_')}.py").write_text("raise ImportError")
    env = warm.COLD | {"PYTHONPATH": f"{tmp_path}:{runs.ROOT}"}
    result = runs.command("doctor", "hw=cpu", "hw.kernels=portable", cwd=tmp_path, env=env)
    assert result.returncode == 1 and "xopen cannot be imported" in result.stderr, result.stderr
    shown = result.stdout.partition("missing")[2]
    assert all(name in shown for name in missing)


@pytest.mark.slow
@pytest.mark.launch
def test_this_machine_is_accepted_with_no_download(tmp_path):
    env = {"HF_HOME": str(tmp_path / "hub")}
    result = runs.command("doctor", "--acceptance", "hw=cpu", "output_dir=out", cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    parts = json.loads((tmp_path / "out" / "acceptance.json").read_text())["parts"]
    assert {name: one["status"] for name, one in parts.items()} == dict.fromkeys(command.checks(True), PASSED)
    assert "kernels c" in parts["doctor"]["summary"]
    assert 0 < parts["update SmolLM2-135M"]["figures"]["share_of_product_rate"] < 1.5
    assert not list((tmp_path / "hub").rglob("models--*"))
