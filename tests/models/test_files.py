import time
from concurrent.futures import ThreadPoolExecutor

from trainers.data.cache import Cache
from trainers.models import files


def test_one_rank_downloads_while_the_others_wait(model_folder, tmp_path, monkeypatch):
    cache, downloads = [], []

    def snapshot_download(name, **_):
        if not cache:
            downloads.append(name)
            time.sleep(0.2)
            cache.append(str(model_folder))
        return cache[0]

    monkeypatch.setattr(files.huggingface_hub, "snapshot_download", snapshot_download)
    with ThreadPoolExecutor(3) as ranks:
        opened = list(ranks.map(lambda _: files.ModelFiles("model.path", "a/b", Cache(), False), range(3)))
    assert downloads == ["a/b"] and {one.folder for one in opened} == {model_folder}
