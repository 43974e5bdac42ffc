"""Each form of file and of row, and what is refused."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import random
import tarfile
from decimal import Decimal

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from tests.support import runs, tiny
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.readers import csv_rows, json_rows, limits, parquet
from trainers.data.readers import text as reading
from trainers.data.sources.source import open_source
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.prompts import PromptEncoder
from trainers.data.tokenized.sft import SftEncoder

ROWS = [
    {"question": 'caf\xe9, "a"; b\nc', "answer": "007"},
    {"question": "[{1} + 1]", "answer": "1.50"},
    {"question": "nothing?", "answer": "NA"},
]


def as_table(rows, delimiter=",", header=("question", "answer"), end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_parquet(rows):
    table = pyarrow.Table.from_pylist(rows) if isinstance(rows, list) else rows
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    return content.getvalue()


def as_tar(name):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo(name))
    return content.getvalue()


def packed(text, codec="zstd"):
    return pyarrow.compress(text.encode(), codec, asbytes=True)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def read(name, **settings):
    return [row.columns for row in open_source(DataConfig("file", **settings), "train", str(name), Cache()).rows()]


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


FORMS = {
    "a.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "lines.json": as_lines(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "other case.jsonl": as_lines([{"Question": row["question"], "ANSWER": row["answer"]} for row in ROWS]),
    "a.csv": as_table(ROWS),
    "a.tsv": as_table(ROWS, "\t"),
    "EXCEL.CSV": as_table(ROWS, ";", end="\r\n").encode("utf-8-sig"),
    "sep.csv": "sep=;\n" + as_table(ROWS, ";"),
    "utf16.csv": as_table(ROWS, "\t").encode("utf-16"),
    "title.csv": "Sums for Tuesday,\n,\n" + as_table(ROWS, header=(" Question", "ANSWER ")) + ",\n\n",
    "joined.csv": as_table(ROWS[:1]) + as_table(ROWS[1:]),
    "joined from Excel.csv": as_table(ROWS[:1]).encode("utf-8-sig") + as_table(ROWS[1:]).encode("utf-8-sig"),
    "a.parquet": as_parquet(ROWS),
    "a.jsonl.gz": gzip.compress(as_lines(ROWS).encode()),
    "a.csv.gz": gzip.compress(as_table(ROWS).encode()),
    "of pandas.parquet.gzip": as_parquet(ROWS),
    "a.parquet.gz": gzip.compress(as_parquet(ROWS)),
    "unpacked.jsonl.gz": as_lines(ROWS),
    "of Impala.parquet": as_parquet([{name: text.encode() for name, text in row.items()} for row in ROWS]),
    "a.pq": as_parquet(ROWS),
    "packed.jsonl": gzip.compress(as_lines(ROWS).encode()),
    "big-endian.jsonl": ("\ufeff" + as_lines(ROWS)).encode("utf-16-be"),
    "old Mac.csv": as_table(ROWS).replace("\n", "\r"),
    "a.jsonl.zst": packed(as_lines(ROWS)),
    "two frames.jsonl.zst": packed(as_lines(ROWS[:1])) + packed(as_lines(ROWS[1:])),
    "of pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0size" + packed(as_lines(ROWS)),
    "A.CSV.ZSTD": packed(as_table(ROWS)),
    "a.json.xz": lzma.compress(json.dumps(ROWS, indent=2).encode("utf-16")),
    "two streams.tsv.bz2": bz2.compress(as_table(ROWS[:1], "\t").encode())
    + bz2.compress(as_table(ROWS[1:], "\t").encode()),
    "a.jsonl.lz4": packed(as_lines(ROWS), "lz4"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_rows_of_a_clean_file(name, tmp_path):
    assert [{key: row[key] for key in ROWS[0]} for row in read(write(tmp_path / name, FORMS[name]))] == ROWS
    assert read(tmp_path) == read(tmp_path / name)


def test_nothing_is_added_to_a_row_and_nothing_lost(tmp_path):
    assert read(write(tmp_path / "a.csv", "prompt,completion\nIt is, Paris\n"))[0]["completion"] == " Paris"
    calls = [{"prompt": "a", "call": {"x": 1}}, {"prompt": "b", "call": {"y": 2}}]
    assert read(write(tmp_path / "a.parquet", as_parquet(calls))) == calls
    row = {"instruction": "c", "context": "d", "history": [["a", "b"]], "Response": "e"}
    (found,) = read(tiny.write_rows(tmp_path / "a.jsonl", [row]))
    assert [turn["content"] for turn in found["prompt"]] == ["a", "b", "c\n\nd"] and found["Response"] == found[
        "answer"
    ]


def test_parquets_own_types_are_read_as_json_would_have_them(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    text = pyarrow.string()
    maps = pyarrow.array([[list(turn.items()) for turn in turns], [None]], pyarrow.list_(pyarrow.map_(text, text)))
    table = pyarrow.table({"turns": maps, "answer": [Decimal("0.00000012"), None]})
    expected = [{"turns": turns, "answer": "0.00000012"}, {"turns": [None], "answer": None}]
    assert read(write(tmp_path / "a.parquet", as_parquet(table))) == expected


def test_tool_calls_of_any_fields_come_through_datasets_unchanged(tmp_path):
    def row(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]}

    rows = [row({"x": 1}), row({"x": "one", "y": None})]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == rows
    repository = tiny.write_repository(tmp_path / "repository", {"train": rows})
    source = open_source(DataConfig("hub", repo=str(repository)), "train", "train", Cache())
    assert [row.columns for row in source.rows()] == rows


def test_a_partitioned_folder_gives_the_rows_that_were_written(tmp_path):
    rows = [row | {"system": system} for row, system in zip(ROWS, ["a=b/c", "Be brief.", None], strict=True)]
    folder = tmp_path / "system=outside"
    pyarrow.parquet.write_to_dataset(pyarrow.Table.from_pylist(rows), folder, partition_cols=["system"])
    for mark in ("_SUCCESS", "_metadata"):
        write(folder / mark, "")
    assert read(folder) == [rows[1], ROWS[2], rows[0]]  # in the order of the folders' names
    whole, matched = (open_source(DataConfig("file"), "train", str(name), Cache()) for name in (folder, folder / "*/*"))
    assert whole.files == matched.files and whole.key != matched.key

    (tmp_path / "json/context=4k").mkdir(parents=True)
    for name in ("_more.jsonl", "part-0.json", "train.parquet"):
        write(tmp_path / "json/context=4k" / name, (as_parquet if "parquet" in name else as_lines)([{"text": "a"}]))
    assert read(tmp_path / "json") == [{"text": "a"}, {"text": "a", "context": "4k"}, {"text": "a"}]

    write(folder / "_started_1", "")  # Under Databricks, such a folder may hold the files of a failed write.
    with pytest.raises(ConfigError, match="_started_1, which is no file of rows"):
        read(folder)


def test_text_that_looks_like_json_comes_through_datasets_as_text(tmp_path):
    contents = [[{"type": "text", "text": "a"}], "42", '{"a": 1}', "[1, 2]", "plain"]
    answers = [["a"], "1.10", "1e3", "null", "plain"]
    rows = [
        {"messages": [{"role": "user", "content": content}], "answer": answer, "extra_info": b"\x80"}
        for content, answer in zip(contents, answers, strict=True)
    ]
    messages = datasets.List({"role": datasets.Value("string"), "content": datasets.Json()})
    features = datasets.Features(messages=messages, answer=datasets.Json(), extra_info=datasets.Value("binary"))
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == rows


def test_globs_folders_and_hub_ids(tmp_path, monkeypatch):
    for name, content in {"1.csv": as_table(ROWS[:1]), "2.parquet": as_parquet(ROWS[1:]), "README.md": "About"}.items():
        write(tmp_path / name, content)
    (tmp_path / ".ipynb_checkpoints").mkdir()
    write(tmp_path / ".ipynb_checkpoints" / "1.csv", as_table(ROWS))
    assert read(tmp_path) == read(tmp_path / "[12].*") == ROWS
    write(tmp_path / "notes.docx", "")
    with pytest.raises(ConfigError, match=r"notes\.docx, which is no file of rows"):
        read(tmp_path)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    with pytest.raises(ConfigError, match="Save the rows with `to_parquet`"):
        read(tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    tiny.write_repository(tmp_path / "org/name", {"train": ROWS[:1], "hard": ROWS[1:]})
    assert read("org/name:hard", subset="main") == ROWS[1:]


@pytest.mark.parametrize("seed", range(10))
def test_random_text_survives_every_form(seed, tmp_path):
    rng = random.Random(seed)

    def text():
        return "x" + "".join(rng.choices("ab01 ,;|\t\n\"'\\[]{}:\u2028\U0001f600", k=rng.choice([0, 9, 9, 30000])))

    rows = [{"question": text(), "answer": text()} for _ in range(rng.randint(1, 30))]
    indented = json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=seed % 2)
    forms = {"a.jsonl": as_lines(rows), "a.json": indented, "a.csv": as_table(rows, rng.choice(",;\t|"))}
    for name, content in forms.items():
        assert read(write(tmp_path / name, content)) == rows, name


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\n1,2\nWhat is 1,000?,3\n", "line 3 has 3 cells, and the header has 2"),
        ("a.csv", 'question,answer\n"a\nb",2\nc\n', "line 4 has 1 cells"),
        ("a.csv", 'question,answer\n"open,2\nb,3\n', "line 2 is not valid CSV"),
        ("a.csv", "question,answer\n1,2\nanswer,question\n", "line 3 repeats the header in another order"),
        ("a.tsv", 'question\tanswer\n"Who\t1\nb\t2\nlong as 5"\t3\n', "line 2 opens a quote"),
        ("a.jsonl", '{"conversations": [{"from": "bard", "value": "a"}]}', "from `bard`"),
        ("a.csv", "q,a\n1,2\n", "no header .* data.prompt_key"),
        ("a.csv", "1+1,2\nquestion,answer\n2+2,4\n", "line 1 looks like a row"),
        ("a.csv", "question,Question\n1,2\n", "`question` twice"),
        ("a.csv", b"question\ncaf\xe9\n", "line 2 is not UTF-8"),
        ("a.csv", "question\na\0b\n", "line 2 .* its NUL character"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "```csv\nquestion,answer\n1,2\n```\n", "line 4 has 1 cells.* begins with '```'"),
        ("a.jsonl", "// sums\n{}", "line 1 is not valid JSON .*'// sums'"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "line 2: the file ends before its array does"),
        ("a.json", '[{"a": 1},\n\n{"a": tru}, ' + '{"a": 1},' * 9 + "]", "line 3 is not valid JSON"),
        ("a.jsonl", '{"a": 1, "a": 2}', "`a` is there twice"),
        ("a.jsonl", '{"a":' * 70 + "1" + "}" * 70, "nested more than 64 deep"),
        ("a.jsonl", '{"a": 1}\n{"a": "' + "x" * 2**17, "line 2 has more than 100,000 characters"),
        ("a.json", '[{"a": "' + "x" * 2**18, "line 1 has more than 100,000 characters"),
        ("a.json", '[{"a": 1},\n{"a": "' + "x" * 100_000 + '"}]', "line 2 has more than 100,000 characters"),
        ("a.parquet", as_parquet([{"a": [""]}, {"a": ["x" * 60_000] * 2}]), "row 2 has more than 100,000 characters"),
        ("a.csv", "text,b\n" + ",".join(['"' + "x\n" * 30_000 + '"'] * 2), "line 2 has more than 100,000 characters"),
        ("a.csv", 'text\n"' + "x\n" * 60_000 + '"', "line 2 has more than 100,000 characters"),
        ("a.jsonl", '{"a":' * 9000 + "1" + "}" * 9000, "line 1 is nested more than 64 deep"),
        ("a.json", '[{"a":' + "[" * 9000 + "]" * 9000 + "}]", "line 1 is nested more than 64 deep"),
        ("a.csv", as_table([{"": json.dumps([{"content": nested(300)}])}], header=["prompt"]), "line 2 is nested more"),
        ("a.csv", as_table([{"": str([{"content": nested(300)}])}], header=["prompt"]), "line 2 is nested more"),
        ("a.parquet", as_parquet([nested(65)]), "a.parquet is nested more than 64 deep"),
        ("a.parquet", as_parquet(pyarrow.table([["a"], ["b"]], names=["answer"] * 2)), "`answer` twice"),
        ("a.parquet", as_parquet([{"answer": b"\xff"}]), "row 1: `answer` holds bytes that are not UTF-8"),
        ("a.csv", "text" + "," * 16_384, "more than 16,384 columns"),
        ("a.jsonl.gz", gzip.compress(b"\n" * 2000), "more than 1,000 blank lines.* by line 1001"),
        ("a.jsonl", ("{}" + " " * 30_000 + "\n") * 3, "64,000 blank characters"),
        ("a.json", " " * 70_000, "64,000 blank characters"),
        ("a.csv", "text,b\n" + ",\n" * 2000, "more than 1,000 blank lines"),
        ("a.tar.gz", as_tar("a.jsonl"), "an archive. Unpack it"),
        ("a.parquet.zst", pyarrow.compress(as_parquet(ROWS), "zstd", asbytes=True), "compressed Parquet"),
        ("a.bin", as_parquet(ROWS), "is a Parquet file.* the suffix .parquet"),
        ("unpacked.jsonl.zst", as_lines(ROWS), "damaged or cut short"),
        ("a.jsonl.lz4", packed(as_lines(ROWS), "lz4")[:-9], "damaged or cut short"),
        ("a.jsonl.bz2", bz2.compress(as_lines(ROWS).encode())[:-9], "damaged or cut short"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\0\xa8\x11\0\0{}", "zstd -d --long=31"),
        ("a.jsonl.zst", packed(as_lines(ROWS))[:-9], "damaged or cut short"),
        ("a.jsonl.xz", lzma.compress(as_lines(ROWS).encode())[:30] + bytes(99), "damaged or cut short"),
        ("a.jsonl.gz", gzip.compress(as_lines(ROWS).encode())[:-9], "damaged or cut short"),
        ("a.parquet", as_parquet(ROWS)[:-9], "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_broken_file_is_named_with_its_line_and_the_cause(name, content, message, tmp_path, monkeypatch):
    for module in (limits, json_rows, parquet, csv_rows, reading):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100_000)
    monkeypatch.setattr(limits, "MAX_BLANK_LINES", 1000)
    with pytest.raises(ConfigError, match=message):
        read(write(tmp_path / name, content))


def test_files_up_to_the_limits_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BLANK_LINES", 1000)
    assert len(read(write(tmp_path / "spaced.jsonl", "{}\n\n\n" * 2000))) == 2000
    assert read(write(tmp_path / "deep.jsonl", as_lines([nested(64)]))) == [nested(64)]
    header = ["text", *(f"c{number}" for number in range(16_383))]
    row = dict.fromkeys(header, "x")
    assert read(write(tmp_path / "wide.csv", as_table([row], header=header))) == [row]
    monkeypatch.setattr(parquet, "MAX_ROW_CHARACTERS", 1000)
    rows = [{"text": "\u7b54" * 999 + letter} for letter in "abc"]  # Characters count, and not bytes.
    assert read(write(tmp_path / "long.parquet", as_parquet(rows))) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_are_those_of_pythons_own_reader_wherever_the_chunks_end(encoding):
    generator = random.Random(0)
    for _ in range(200):
        content = "".join(generator.choices("ab\r\n\xe9\u2028\U0001f600", k=generator.randrange(40))).encode(encoding)
        size, limit = generator.randint(1, 9), generator.randint(1, 9)
        chunks = [content[start : start + size] for start in range(0, len(content), size)]
        reference = io.TextIOWrapper(io.BytesIO(content), encoding)
        expected = list(iter(functools.partial(reference.readline, limit), ""))
        assert list(reading.split_lines(reading.decode(chunks, "strict"), limit)) == expected


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": [user("1+1?")], "reward_model": {"ground_truth": "2"}, "answer": "worked"}, {}),
        ({"instruction": "1+1?", "input": "", "output": "2"}, {}),
        ({"conversations": [{"from": "human", "value": "1+1?"}, {"from": "gpt", "value": "2"}]}, {}),
        ({"messages": json.dumps([user("1+1?"), {"role": "assistant", "content": "2"}])}, {}),
        ({"prompt": str([user("1+1?")]), "answer": "2"}, {}),
        ({"problem": "1+1?", "answer": "2"}, {}),
        ({"Q": "1+1?", "meta": {"gold": "2"}}, {"prompt_key": "q", "answer_key": "meta.gold"}),
    ],
    ids=["verl", "Alpaca", "ShareGPT", "messages in a cell", "as pandas writes them", "problem", "own keys"],
)
def test_each_form_of_row_serves_rl_and_sft(row, settings, tmp_path):
    data = DataConfig("file", train=str(tiny.write_rows(tmp_path / "a.jsonl", [row])), system_prompt="ab", **settings)
    chat = ChatFormatter(
        data,
        tiny.tokenizer("{% for m in messages %}{{ m.role[0] in 'sa' and '-' or '+' }}{{ m.content }}<eos>{% endfor %}"),
    )
    (prompt,) = Mixture.load(data, "train", PromptEncoder(data.prompt_key, chat), Cache(), None)
    assert chat.tokenizer.decode(prompt.ids) == "-ab<eos>+1+1?<eos>" and prompt.row.columns[data.answer_key] == "2"
    chat = ChatFormatter(data, tiny.tokenizer())
    (shown,) = Mixture.load(data, "train", SftEncoder(data, TurnFinder(chat, [tiny.EOS]), None), Cache(), None)
    assert chat.tokenizer.decode(shown.ids[shown.is_target]) == "2<eos>"


def test_a_weighted_mix_keeps_its_shares_and_a_held_out_share_is_never_trained_on(tmp_path):
    paths = [tiny.write_rows(tmp_path / f"{c}.jsonl", [{"prompt": f"{c}{n}"} for n in range(20)]) for c in "ab"]
    data = runs.job("data=file", f"data.train=[3,{paths[0]},1,{paths[1]}]", "data.split=4,1").config.data
    train, held_out = (
        Mixture.load(data, key, PromptEncoder(None, ChatFormatter(data, tiny.tokenizer())), Cache(), None)
        for key in ("train", "eval")
    )
    order = train.order(seed=0, shuffle=True)
    drawn = [train[order[position]].content for position in range(9968, 10032)]
    assert sum(text[0] == "a" for text in drawn) == 48 and len({text for text in drawn if text[0] == "a"}) == 16
    assert (len(train), len(held_out)) == (32, 8) and not {p.content for p in held_out} & {p.content for p in train}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_joined_files_may_each_bring_a_byte_order_mark(name, tmp_path):
    joined = "".join(f"\ufeff{as_lines([row])}" for row in ROWS) + "\ufeff"
    assert read(write(tmp_path / name, joined)) == read(write(tmp_path / "plain.jsonl", as_lines(ROWS)))


def test_messages_with_doubled_braces_are_refused_by_their_line(tmp_path):
    rows = [{"messages": "[{'role': 'user', 'content': {{'a': 1}}}]"}]
    with pytest.raises(ConfigError, match="line 1 has a cell that begins as messages do"):
        read(write(tmp_path / "rows.jsonl", as_lines(rows)))


def test_a_speaker_is_read_whatever_its_spaces_and_case(tmp_path):
    (row,) = read(write(tmp_path / "rows.jsonl", as_lines([{"conversations": [{"from": "Human ", "value": "a"}]}])))
    assert row["messages"] == [{"role": "user", "content": "a"}]
