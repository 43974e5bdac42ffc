"""The order of a blend's windows, within a stage and from one to the next."""

import json
import random

import numpy as np
import pytest

from tests.support import corpora
from trainers.data.corpus.indexed import IndexedDataset
from trainers.data.corpus.order import BlendedWindows
from trainers.data.corpus.windows import TokenWindows, short_names


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("order")
    return [IndexedDataset.open(corpora.write(root / str(seed), corpora.random_documents(seed))) for seed in range(3)]


def source(dataset, length=4, weight=1, name=""):
    return TokenWindows(dataset, (0, len(dataset.tokens)), length, weight, name)


def test_a_blend_takes_from_the_source_furthest_behind(datasets):
    sources = [source(dataset, weight=weight) for dataset, weight in zip(datasets, [5, 3, 2], strict=True)]
    blend = BlendedWindows(sources, seed=0, shuffle=True, start={})
    assert [blend.next().source for _ in range(10)] == [0, 1, 2, 0, 1, 0, 2, 0, 1, 0]


@pytest.mark.parametrize("seed", range(8))
def test_no_token_is_predicted_again_before_all_of_its_source_have_been(seed, datasets):
    rng = random.Random(seed)
    times_predicted = [np.zeros(len(dataset.tokens), dtype=int) for dataset in datasets]
    places = {}
    for _ in range(12):
        chosen = rng.sample(range(3), rng.randint(1, 3))
        length = rng.choice([3, 3, 7, 16])
        sources = [source(datasets[number], length, rng.randint(1, 3)) for number in chosen]
        blend = BlendedWindows(sources, rng.randrange(2), rng.random() < 0.8, places)
        budget = rng.randint(1, 250)
        tokens = 0
        for _ in range(blend.windows_for(budget)):
            window = blend.next()
            counts = times_predicted[chosen[window.source]]
            for start, stop in window.spans:
                counts[start:stop] += 1
            assert counts[0] == 0 and np.ptp(counts[1:]) <= 1 and 0 < window.tokens <= length
            tokens += window.tokens
        assert blend.tokens_taken() == tokens and budget <= tokens < budget + length * (len(chosen) + 1)
        places = json.loads(json.dumps(blend.places()))
    assert max(counts.max() for counts in times_predicted) > 2


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("/d/web /d/code", "web code"),
        ("/d/web/train /d/code/train", "web/train code/train"),
        ("d/web d/web", "web-1 web-2"),
    ],
)
def test_sources_get_short_names_that_differ(names, expected, datasets):
    assert short_names([source(datasets[0], name=name) for name in names.split()]) == expected.split()
