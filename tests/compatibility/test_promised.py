"""The product has all that promised.yaml lists. The runs of test_stored_files.py hold its metrics and files."""

import contextlib
import inspect
import itertools
import pkgutil
import runpy

import numpy as np
import pytest
import yaml

from tests.compatibility import stored
from tests.compatibility.stored import PROMISED
from tests.support import runs
from trainers.rollout.base import Response

PYTHON, STATUSES = PROMISED["python"], PROMISED["exit statuses"]


def covering(options):
    """Return as few lists of `key=option` as have each key's every option between them."""
    count = max(map(len, options.values()))
    return [[f"{key}={values[index]}" for key, values in options.items() if values[index:]] for index in range(count)]


def flatten(node, prefix=""):
    """Return the config's values, its maps among them, by their dotted keys."""
    found = {}
    for name, value in node.items():
        found[prefix + name] = value
        if isinstance(value, dict):
            found |= flatten(value, f"{prefix}{name}.")
    return found


def test_each_command_and_each_option_of_a_group_is_known():
    lines = covering(PROMISED["groups"])
    assert len(lines) >= len(PROMISED["commands"])
    for command, words in zip(itertools.cycle(PROMISED["commands"]), lines):
        assert runs.composed(command, *words).command == command


@pytest.mark.parametrize("words", covering(PROMISED["choices"]), ids=lambda words: words[0])
def test_each_key_takes_its_choices(words):
    runs.job("algo=grpo", "model.lora.rank=2", *words)


@pytest.mark.launch
def test_the_command_has_each_key_and_reads_each_variable(tmp_path):
    variables = PROMISED["variables"]["for keys"]
    values = {name: str(number) for number, name in enumerate(variables, 101)}
    (tmp_path / "site.yaml").write_text("slurm: {account: ours}")
    site = {PROMISED["variables"]["site file"]: "site.yaml"}
    result = runs.command("--cfg", "job", "--resolve", cwd=tmp_path, env=values | site)
    assert result.returncode == 0, result.stderr
    config = flatten(yaml.safe_load(result.stdout))
    keys = {f"{block}.{name}".lstrip(".") for block, names in PROMISED["keys"].items() for name in names}
    assert sorted(keys - config.keys()) == []
    for name, key in variables.items():
        assert float(config[key]) == float(values[name])
    assert config["slurm.account"] == "ours"


@pytest.mark.launch
@pytest.mark.parametrize(
    ("ending", "squeue"),
    [("failure", "echo CANCELLED None"), ("interrupted", "kill -INT $PPID; echo RUNNING None")],
    ids=["cancelled in Slurm", "Ctrl-C"],
)
def test_a_job_that_does_not_finish_has_its_exit_status(ending, squeue, tmp_path):
    words = ["hw=cpu", "launcher=slurm", "output_dir=run"]
    path = stored.with_programs(tmp_path / "bin", sbatch="echo 7", squeue=squeue, scancel="", scontrol="")
    result = runs.command(*words, cwd=tmp_path, env={"PATH": path, "HF_HUB_OFFLINE": "1"})
    assert result.returncode == STATUSES[ending]
    assert "Slurm job 7" in result.stderr and "Traceback" not in result.stderr
    assert not stored.missing_files(tmp_path / "run", "slurm")


def test_the_examples_are_where_the_manual_has_them():
    for example in PROMISED["examples"]:
        path, _, function = example.partition(":")
        assert (runs.ROOT / path).is_file()
        assert not function or function in runpy.run_path(str(runs.ROOT / path))


def test_the_parts_that_configs_name_are_in_their_modules():
    for target in PYTHON["targets"]:
        assert inspect.isclass(pkgutil.resolve_name(target))


@pytest.mark.parametrize("name", PYTHON["bases"])
def test_a_released_subclass_fits_its_base(name):
    base, methods = pkgutil.resolve_name(name), PYTHON["bases"][name]
    for method, parameters in methods.items():
        assert list(inspect.signature(getattr(base, method)).parameters) == ["self", *parameters]
    assert base.__abstractmethods__ <= methods.keys()


@pytest.mark.parametrize("name", PYTHON["built"])
def test_a_type_is_built_by_position_and_by_keyword(name):
    kind, fields = pkgutil.resolve_name(name), PYTHON["built"][name]
    for names in (fields["required"], fields["required"] + fields["optional"]):
        values = {field: object() for field in names}
        for built in (kind(*values.values()), kind(**values)):
            assert {field: getattr(built, field) for field in names} == values


class OwnSampler:
    """Its responses have one token and two. It fails if what it receives lacks a promised field."""

    keeps_own_weights = True

    def __init__(self, config, device):
        pass

    @contextlib.contextmanager
    def serve(self, model, on_progress):
        self.check(model=model)
        yield self.generate

    def generate(self, requests, sampling, claims=None):
        self.check(request=requests[0], sampling=sampling, claims=claims)
        for _ in requests:
            lengths = [1 + sample % 2 for sample in range(sampling.samples)]
            responses = [Response(np.full(n, 5), np.zeros(n, np.float32), truncated=False) for n in lengths]
            yield claims.take(0), responses

    def check(self, **received):
        for name, value in received.items():
            assert [field for field in PYTHON["received"][name] if not hasattr(value, field)] == []


@pytest.mark.parametrize("release", stored.RELEASES[-1:])
def test_a_sampler_receives_the_promised_fields(work):
    words = stored.expected("grpo")["words"]
    run = runs.here(work / "own", *words, "train.steps=1", f"rollout._target_={__file__}:OwnSampler")
    assert runs.metrics(run)[-1]["response_length/mean"] == 1.5
