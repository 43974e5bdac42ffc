"""CPU time and memory to read files of two sizes, and to refuse files beyond each limit.

python -m benchmarks.reading
"""

import gzip
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from benchmarks import markdown
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.corpus.documents import Documents
from trainers.data.sources.source import open_source

CAP_BYTES = 2 * 2**30
CAP_SECONDS = 60
SENTENCE = "the quick brown fox jumps over one lazy dog, and "
MB = 10**6


def _rows(count: int) -> list[dict[str, str]]:
    return [{"question": f"{SENTENCE}{number}", "answer": str(number)} for number in range(count)]


def _lines(count: int) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in _rows(count)).encode()


def _csv(rows: int, columns: int) -> bytes:
    header = ",".join(["text", *(f"c{number}" for number in range(1, columns))])
    row = ",".join(["x"] * columns)
    return (f"{header}\n" + f"{row}\n" * rows).encode()


def _parquet(table: Any) -> bytes:
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, store_schema=False)
    return sink.getvalue().to_pybytes()


def _repeated_row(characters: int) -> bytes:
    texts = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["x" * characters])
    return _parquet(pyarrow.table({"text": texts}))


def _gzipped(blank: bytes, megabytes: int) -> bytes:
    return gzip.compress(blank * (MB // len(blank))) * megabytes


def _two_cells(characters: int) -> bytes:
    cell = '"' + ("x" * 99 + "\n") * (characters // 200) + '"'
    return f"text,more\n{cell},{cell}\n".encode()


class Case(NamedTuple):
    """A file that is read at several sizes."""

    unit: str  # of the sizes
    file_name: str
    content: Callable[[int], bytes]  # at a size
    sizes: tuple[int, ...]


CASES = [
    Case("rows", "a.jsonl", _lines, (20_000, 200_000)),
    Case("rows", "a.jsonl.zst", lambda n: pyarrow.compress(_lines(n), "zstd", asbytes=True), (20_000, 200_000)),
    Case("rows", "a.json", lambda n: json.dumps(_rows(n)).encode(), (20_000, 200_000)),
    Case("rows", "a.csv", lambda n: _csv(n, 2), (20_000, 200_000)),
    Case("rows", "a.parquet", lambda n: _parquet(pyarrow.Table.from_pylist(_rows(n))), (20_000, 200_000)),
    Case("columns, in 20 rows", "a.csv", lambda n: _csv(20, n), (1_600, 16_000, 50_000)),
    Case("characters in a row", "a.json", lambda n: json.dumps([{"text": "x" * n}]).encode(), (16 * MB, 20 * MB)),
    Case("characters in a row", "a.csv", _two_cells, (16 * MB, 20 * MB)),
    Case("characters in each of 1,000 rows", "a.parquet", _repeated_row, (20 * MB,)),
    Case("levels", "a.jsonl", lambda n: b'{"a":' * n + b"1" + b"}" * n, (100_000,)),
    Case("MB of blank lines", "a.jsonl.gz", lambda n: _gzipped(b"\n", n), (4_000,)),
    Case("MB of blank rows", "a.csv.gz", lambda n: gzip.compress(b"text,b\n") + _gzipped(b",\n", n), (4_000,)),
    Case("MB of spaces", "a.json.gz", lambda n: _gzipped(b" ", n), (4_000,)),
    Case("MB on one line, tokenized", "a.txt", lambda n: (SENTENCE * (n * MB // len(SENTENCE))).encode(), (2, 20)),
]


def table() -> Iterator[str]:
    yield markdown.header("File", "Size", "CPU seconds", "Peak MiB", "Result")
    for case in CASES:
        outcomes = [_measure_in_subprocess(case, size) for size in case.sizes]
        cells = [", ".join(values) for values in zip(*outcomes, strict=True)]
        sizes = "; ".join(f"{size:,}" for size in case.sizes)
        yield markdown.row(f"`{case.file_name}`", f"{sizes} {case.unit}", *cells)


def _measure_in_subprocess(case: Case, size: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / case.file_name
        path.write_bytes(case.content(size))
        command = [sys.executable, "-m", "benchmarks.reading", str(path)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _measure(path: Path) -> list[str]:
    """Read the file in this process, which is killed at the caps. Return the seconds, the peak MiB and the result."""
    data = DataConfig("file")
    items: Iterator[Any]
    if path.suffix == ".txt":
        items = Documents(data, "train", str(path), Cache()).batches(_tokenizer())
    else:
        items = open_source(data, "train", str(path), Cache()).rows()
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))
    start = time.process_time()
    result = "read"
    try:
        for _ in items:
            pass
    except ConfigError as error:
        if "the most for" not in str(error):
            raise
        result = "refused"
    seconds = time.process_time() - start
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return [f"{seconds:.2f}", str(peak_kib // 1024), result]


def _tokenizer() -> Any:
    # These take seconds and much memory to import, which the other cases should not count.
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([SENTENCE * 2], show_progress=False, special_tokens=["<eos>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<eos>")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(_measure(Path(sys.argv[1]))))
    else:
        print(*table(), sep="\n")
