import pytest

from tests.support import callers


@pytest.fixture(scope="session")
def caller_folder(tmp_path_factory):
    return callers.save(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="session")
def calling(caller_folder, rows_file):
    """The overrides of a short run of a model that calls tools, with no tools and no reward yet."""
    return [
        *(f"model.path={caller_folder}", "data=file", f"data.train={rows_file}", "data.shuffle=false", "logger=[]"),
        *(
            "algo=dr_grpo",
            "algo.loss_aggregation=token-mean",
            "train.steps=1",
            "train.batch_size=3",
            "train.precision=fp32",
        ),
        *("rollout.samples=4", "rollout.max_new_tokens=400", "rollout.dump=true"),
    ]
