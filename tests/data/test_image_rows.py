"""Rows with images, as people save them."""

import base64
import functools
import http.server
import io
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support import runs, seeing, tiny
from trainers.algorithms.context import Context
from trainers.algorithms.supervised import Supervised
from trainers.commands import preview
from trainers.config.errors import ConfigError
from trainers.data.images import decoding
from trainers.data.sources.in_memory import store_rows
from trainers.distributed.peers import Peers

PICTURE = seeing.picture(0)


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


DATA_URL = f"data:image/png;base64,{base64.b64encode(encoded(PICTURE)).decode()}"


def chat(*parts):
    return [
        {"role": "user", "content": [*parts, {"type": "text", "text": "1+2"}]},
        {"role": "assistant", "content": "3"},
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing.save(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


@pytest.fixture
def read(model, tmp_path):
    """A function that gives the examples of rows, or of a file. They lie beside a.png."""
    PICTURE.save(tmp_path / "a.png")

    def read(rows, *words):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        config = runs.job("algo=sft", f"model.path={model}", "data=file", f"data.train={path}", *words).config
        return list(Supervised(Context(config, runs.CPU, Peers()))._train)

    return read


def test_every_form_gives_the_same_tokens_and_pixels(read, tmp_path):
    plain = {"question": "1+2", "answer": "3"}
    turns = [{"from": "human", "value": "<image>1+2"}, {"from": "gpt", "value": "3"}]
    rows = [
        {"messages": chat({"type": "image"}), "images": ["a.png"]},
        {"messages": chat({"type": "image", "image": "a.png"})},
        {"messages": chat({"type": "image", "path": str(tmp_path / "a.png"), "text": None})},
        {"messages": chat({"type": "image_url", "image_url": {"url": DATA_URL}})},
        {"conversations": turns, "image": "a.png"},
        plain | {"Image": f"file://{tmp_path}/a.png"},
        plain | {"images": [{"bytes": None, "path": "a.png"}]},
    ]
    hub_form = plain | {"image": {"bytes": encoded(PICTURE), "path": "elsewhere.png"}}
    pq.write_table(pa.Table.from_pylist([hub_form]), tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text('question,answer,images\n1+2,3,a.png\n1+2,3,"[""a.png""]"\n')
    from_python = store_rows("data", [plain | {"image": PICTURE}, plain | {"images": [encoded(PICTURE)]}])
    examples = [
        one for source in (rows, tmp_path / "rows.parquet", tmp_path / "rows.csv", from_python) for one in read(source)
    ]

    assert len(examples) == 12 and len({one.ids.tobytes() + one.is_target.tobytes() for one in examples}) == 1
    assert (examples[0].ids == seeing.IMAGE).sum() == 6 and examples[0].is_target.sum() == 2
    assert len({one.images[0].key for one in examples}) == 1  # It follows from the content alone.
    for (image,) in (one.images for one in examples):
        assert decoding.decode(image.source, "").tobytes() == PICTURE.tobytes()


def test_a_path_is_found_as_other_systems_write_it(read, tmp_path):
    (tmp_path / "img").mkdir()
    PICTURE.save(tmp_path / "img/caf\xe9.png")
    cells = ["img/cafe\u0301.png", "img\\caf\xe9.png", " img/caf\xe9.png ", "['img/caf\xe9.png']"]
    examples = read([{"question": "1+2", "answer": "3", "image": cell} for cell in cells])
    assert [one.images[0].source for one in examples] == [str(tmp_path / "img/caf\xe9.png")] * 4


def test_a_picture_is_read_as_a_viewer_shows_it(read):
    exif = Image.Exif()
    exif[0x0112] = 6  # It is to be turned clockwise.
    assert decoding.decode(encoded(PICTURE, exif=exif), "").tobytes() == PICTURE.rotate(-90, expand=True).tobytes()
    opened = Image.open(io.BytesIO(encoded(PICTURE, exif=exif)))
    (example,) = read(store_rows("data", [{"question": "1", "answer": "3", "image": opened}]))
    assert example.images[0].size == (16, 24)
    assert decoding.decode(encoded(Image.new("RGBA", (2, 2))), "").getpixel((0, 0)) == (255, 255, 255)
    deep = Image.fromarray(np.full((2, 2), 257 * 100, np.uint16))
    assert decoding.decode(encoded(deep), "").getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["missing.png"]}, "missing.png is no file"),
        ({"image": "pictures/000123"}, "000123 is no file"),
        ({"image": "iVBOR" * 99}, "cannot be read"),
        ({"image_path": "a.png", "question": "<image>1+2"}, "has a place for an image"),
        ({"images": ["float.tiff"]}, "32-bit numbers"),
        ({"images": ["cut.png"]}, "cut.png cannot be read"),
        ({"images": ["rows.jsonl"]}, "is none of JPEG"),
        ({"images": ["huge.png"]}, "has over 67,108,864 pixels"),
        ({"images": ["thin.png"]}, "cannot take an image of 900 x 2 pixels"),
        ({"images": ["a\0.png"]}, "is no path"),
        ({"images": [7]}, "an image must be a path"),
        ({"images": ["a.png"], "question": "<image><image>"}, "has 1 images, and its messages have a place for 2"),
        ({"messages": chat({"type": "image"})}, "no image in a column"),
        ({"messages": chat({"type": "image", "image": "a.png"}), "image": "b.png"}, "has other images in"),
        ({"answer": "<|image_pad|>"}, "spells <|image_pad|> itself"),
        ({"images": ["a.png"], "videos": ["a.mp4"]}, "has `videos`"),
    ],
    ids=str,
)
def test_a_bad_image_is_reported_with_its_row(row, message, read, tmp_path):
    (tmp_path / "cut.png").write_bytes(encoded(PICTURE)[:-300])
    Image.new("1", (900, 2)).save(tmp_path / "thin.png")
    Image.new("F", (8, 8)).save(tmp_path / "float.tiff")
    if "huge" in str(row):
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    plain = {"question": "1+2", "answer": "3"}
    with pytest.raises(ConfigError) as error:
        read([plain, plain | row])
    assert "rows.jsonl, line 2" in str(error.value) and message in str(error.value)


def test_a_url_is_fetched_only_when_asked(read, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [{"question": "1", "answer": "3", "image": f"http://127.0.0.1:{server.server_port}/a.png"}]
        with pytest.raises(ConfigError, match=r"data\.fetch_images=true"):
            read(rows)
        assert not asked
        for _ in range(2):
            assert read(rows, "data.fetch_images=true")[0].images[0].source == encoded(PICTURE)
        server.shutdown()
    assert asked == ["/a.png"]


def test_a_limit_never_cuts_an_image_and_an_edited_file_is_read_again(read, tmp_path):
    rows = [{"messages": [*chat(), *chat({"type": "image"})], "images": ["a.png"]}]
    (whole,) = read(rows)
    first, *_, last = np.flatnonzero(whole.ids == seeing.IMAGE)
    for limit, kept in ((first + 1, first), (last, first), (last + 1, last + 1)):
        assert len(read(rows, f"data.max_length={limit}")[0].ids) == kept
    seeing.picture(0, (16, 16)).save(tmp_path / "a.png")
    assert len(read(rows)[0].ids) == len(whole.ids) - 2


def test_a_link_that_leads_to_other_pictures_changes_the_rows_and_what_a_resume_compares(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "1", "answer": "3", "image": "current/a.png"}])
    config = runs.job("algo=sft", f"model.path={model}", "data=file", f"data.train={rows}").config
    digests = []
    for version, seed in enumerate([0, 0, 1]):
        folder = tmp_path / str(version)
        folder.mkdir()
        seeing.picture(seed).save(folder / "a.png")
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(folder)
        context = Context(config, runs.CPU, Peers())
        assert Supervised(context)._train[0].images[0].source == str(folder / "a.png")
        digests.append(context.data_digest)
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["algo=reward_model"], "no class that loads such a reward model"),
        (["algo=sft", "data.answer_key=chosen", "data.chat_template={{messages[-1].content}}"], "chat template"),
        (["algo=sft", "data.answer_key=chosen", "model.image_processor.sise=3"], "sise is unknown"),
    ],
)
def test_what_cannot_take_images_is_refused(words, message, model, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "1", "chosen": "2", "rejected": "3", "image": DATA_URL}])
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path / "run", f"model.path={model}", "data=file", f"data.train={rows}", *words)


def test_preview_names_each_image_and_counts_its_tokens(model, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "1", "answer": "2", "image": DATA_URL}])
    runs.call(preview, tmp_path / "run", "algo=sft", f"model.path={model}", "data=file", f"data.train={rows}")
    shown = capsys.readouterr().out
    assert "24 x 16 pixels, 6 tokens" in shown and "<|image_pad|> x 6" in shown
