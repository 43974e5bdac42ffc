"""Has the libraries parse each text once in a process that makes many runs.

Each run gives Hydra, OmegaConf and PyYAML much the same texts, and their parsers are slow beside a tiny model. Our own
code still runs in full each time, an error is never kept, and the real command has the libraries as they are.
"""

import copy
import functools
import importlib.metadata
import io
import sys

import omegaconf.base
import yaml
from hydra.core.override_parser import overrides_parser


@functools.cache
def remember_results():
    overrides_parser.create_functions = functools.cache(overrides_parser.create_functions)
    parser = overrides_parser.OverridesParser
    parser.parse_rule = _remembering(
        parser.parse_rule, key=lambda self, s, rule_name: (id(self.functions), s, rule_name)
    )
    omegaconf.base.parse = functools.cache(omegaconf.base.parse)  # Its trees are only read.
    omegaconf.base.Metadata.__deepcopy__ = _copy_metadata
    yaml.load = _reading_files(_remembering(yaml.load, key=_yaml_key))
    # It parses the whole of a package's description.
    importlib.metadata.version = _remembering(importlib.metadata.version, key=lambda name: (name, *sys.path))


def _remembering(function, key):
    """Return the function with a cache. Each caller gets a copy of the result, which it may change."""
    results = {}

    @functools.wraps(function)
    def remembered(*arguments, **options):
        known_as = key(*arguments, **options)
        if known_as not in results:
            results[known_as] = function(*arguments, **options)
        return copy.deepcopy(results[known_as])

    return remembered


def _yaml_key(stream, Loader):
    """OmegaConf makes its loader anew for each file, so a loader is known by its name."""
    return stream, Loader.__module__, Loader.__qualname__


def _reading_files(load):
    def load_file_or_text(stream, Loader):
        if isinstance(stream, str | bytes):
            return load(stream, Loader)
        if isinstance(stream, io.IOBase) and stream.seekable():
            start = stream.tell()
            try:
                return load(stream.read(), Loader)
            except (yaml.YAMLError, UnicodeError):
                stream.seek(start)  # The library's own error names the file.
        return load.__wrapped__(stream, Loader)

    return load_file_or_text


def _copy_metadata(metadata, memo):
    """Return what `deepcopy` does. Each key of a config has such a record, of which only two fields can change."""
    twin = object.__new__(type(metadata))
    vars(twin).update(vars(metadata))
    twin.flags = copy.copy(metadata.flags)
    cache = metadata.resolver_cache
    twin.resolver_cache = copy.deepcopy(cache, memo) if cache else cache.copy()
    return twin
