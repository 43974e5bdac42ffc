"""What the tests' caches of parsed texts give is what the libraries give."""

import copy

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf


def test_a_result_that_is_changed_leaves_no_trace():
    yaml.safe_load("a: [1]")["a"].append(2)
    assert yaml.safe_load("a: [1]") == {"a": [1]} and yaml.load("a: [1]", yaml.BaseLoader) == {"a": ["1"]}
    OverridesParser.create().parse_override("a=[1]").key_or_group = "b"
    assert OverridesParser.create().parse_override("a=[1]").key_or_group == "a"

    config = OmegaConf.create({"a": 1, "b": "${a}"})
    twin = copy.deepcopy(config)
    twin.a = 2
    OmegaConf.set_readonly(twin, True)
    assert (config.b, twin.b) == (1, 2) and not OmegaConf.is_readonly(config)


def test_a_file_is_read_anew_and_its_error_names_it(tmp_path):
    path = tmp_path / "mine.yaml"
    for value in (1, 2):
        path.write_text(f"a: {value}")
        assert OmegaConf.load(path).a == value
    path.write_text("a: [")
    with pytest.raises(yaml.YAMLError, match=r"mine\.yaml"):
        OmegaConf.load(path)
