import gzip
import io
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

from grail.envs.custom import Custom
from grail.envs.data import tables
from grail.envs.data.backslashes import require_backslashes
from grail.envs.data.rows import Row, Source
from grail.envs.mix import read_env, read_mix
from grail.protocol.errors import ConfigError
from tests.support.envs import adders, sums, write_lines

ROWS = [{"prompt": 'Say "é",\nplease', "answer": "007"}, {"prompt": "Half?", "answer": "0.50"}]
CSV = 'prompt,answer\n"Say ""é"",\nplease",007\nHalf?,0.50\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def rows_of(tmp_path, name, content, env="custom"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = read_env(env, str(tmp_path / name), "instructed", splits=False).data
    return [{"prompt": row.prompt, "answer": row.answer} for row in data.train]


FILES = {
    "plain.csv": CSV,
    "windows.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.tsv": CSV.replace(",0", "\t0").replace(",a", "\ta").encode("utf-16"),
    "titled.csv": "My quiz\n\n" + CSV.replace("prompt,answer", " Question , ANSWER,") + ",\n\n",
    "semicolons.csv": "sep=;\n" + CSV.replace(",0", ";0").replace(",a", ";a"),
    "plain.jsonl": LINES,
    "numbers.jsonl": "\ufeff\n" + LINES.replace('"0.50"', "0.50").replace("}\n", "}\r\n\r\n"),
    "array.json": json.dumps(ROWS, indent=2),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "no-suffix": LINES,
    "table.parquet": parquet(ROWS),
    "packed.parquet.gz": gzip.compress(parquet(ROWS)),
    "one-line.json": json.dumps(ROWS),
    "joined.json": json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:]),
    "twice-ended.csv": CSV.replace("\n", "\r\r\n"),
    "one-word-title.csv": "Question\n" + CSV,
    "joined.csv": CSV.replace("Half", '\ufeff"prompt","answer"\nHalf'),
    "joined-renamed.csv": CSV.replace("Half", "Question, Answer,\nHalf"),
    "joined-swapped.csv": CSV.replace("Half?,0.50", "answer,prompt\n0.50,Half?"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("block", [7, 1 << 20])
def test_files_as_people_save_them(tmp_path, name, block, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", block)
    assert rows_of(tmp_path, name, FILES[name]) == ROWS


BAD_FILES = {
    "empty.csv": ("", "no usable row"),
    "other.csv": ("a,b\n1,2\n", r"has the fields \[a, b\]: it needs prompt"),
    "twice.csv": ("prompt,answer,Answer\na,b,c\n", "'answer' twice"),
    "unquoted.csv": (CSV + "Well, what?,1\n", "line 5 has more cells"),
    "unclosed.csv": (CSV + '"Well,1\nNext,2\n', "line 5 is not CSV"),
    "blank.csv": (CSV + "Why?,\n", "line 5: its answer is empty"),
    "latin.csv": (CSV.encode("cp1252"), "line 2 is not UTF-8"),
    "brackets.csv": (CSV + "Loss?,(3)\n", "two ways"),
    "error.csv": (CSV + "Ratio?,#DIV/0!\n", "spreadsheet error"),
    "commas.csv": ("prompt;answer\nHalf?;2,5\n", "two ways"),
    "thousands.csv": ("prompt;answer\nMany?;1.234\n", "two ways"),
    "book.xlsx": (b"PK\x03\x04", "save the table as CSV"),
    "cut.jsonl": (LINES + '{"prompt": ', "line 3 is not JSON"),
    "twice.jsonl": ('{"prompt": "a", "answer": "b", "answer": "c"}', "line 1 has 'answer' twice"),
    "nested.jsonl": ('{"prompt": "a", "answer": [[1]]}', "not text or a number"),
    "unanswered.csv": ("prompt,gold\na,b\n", r"line 2 has no answer.*--columns.*'gold'"),
    "joined-wider.csv": (CSV + "id,prompt,answer\n1,a,b\n", "line 5 looks like a second header"),
    "quote.tsv": ('prompt\tanswer\n"Hi\t1\nTwo\t2\nSize 5"\t3\n', "line 2 opens a quote.*line 4"),
    "quote-last.tsv": ('prompt\tanswer\nA\t"x\nB\t5"\n', "line 2 opens a quote"),
    "quote-open.tsv": ('prompt\tanswer\n"Hi" he said\t1\n', "line 2 is not CSV"),
    "frac.jsonl": (LINES + r'{"prompt": "a", "answer": "\frac12"}', r"line 3.*\\frac seems meant"),
    "times.json": (
        r'[\n{"prompt": "2 \times 3", "answer": 6}]'.replace(r"\n", "\n"),
        "line 2.*times",
    ),
    "sqrt.jsonl": (r'{"prompt": "\sqrt 4", "answer": 2}', "line 1.*double each backslash"),
    "stand-in.jsonl": (
        '{"input": "a", "output": "b"}\n{"instruction": "a", "input": "", "output": "b"}',
        "line 2 has its prompt in 'instruction'",
    ),
    "no-comma.json": ('[{"prompt": "a", "answer": 1}\n{}]', "line 2 is not JSON"),
    "cut.json": ('[{"prompt": "a", "answer": 1},', "line 1 is not JSON"),
    "deep.jsonl": ("[" * 100_000, "nested too deeply"),
    "surrogate.jsonl": ('{"prompt": "\\ud800", "answer": "b"}', "line 1"),
    "cut.gz": (gzip.compress(LINES.encode())[:-12], "cannot be read"),
    "cut.parquet": (parquet(ROWS)[:-12], "not valid Parquet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(ConfigError, match=f"{name}.*{message}|{message}.*{name}"):
        rows_of(tmp_path, name, content)


def test_limits_hold_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 10_000)
    for content in (gzip.compress(LINES.encode() * 1000), parquet(ROWS * 1000)):
        with pytest.raises(ConfigError, match="over 10,000 bytes"):
            rows_of(tmp_path, "large", content)


@pytest.mark.parametrize("name", ["plain.csv", "plain.jsonl", "array.json", "table.parquet"])
def test_too_many_rows_are_refused_before_any_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    assert rows_of(tmp_path, name, FILES[name]) == ROWS  # though it may have more lines
    monkeypatch.setattr(Custom, "read_row", None)
    with pytest.raises(ConfigError, match="over 2 rows"):
        read_mix("custom", f"{tmp_path / name},{tmp_path / name}")


def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, CSV.encode())
    os.close(writer)
    assert read_env("custom", f"/dev/fd/{reader}", "instructed", splits=False).size("train") == 2
    os.close(reader)


LOST = r"""\frac12 \times \boxed{1} \beta \text{cm} \textbf{a} \theta \right) \rho \nabla x\neq0
    $x\to\\infty$ $a\ne0$ $\nu$ \\(\tau\\) \tan(x) \forall \binom \triangle \nu"""


@pytest.mark.parametrize("written", LOST.split())
def test_a_single_backslash_in_json_is_found(written):
    with pytest.raises(ValueError, match="seems meant"):
        require_backslashes({"messages": [{"content": json.loads(f'"{written}"')}]})


@pytest.mark.parametrize(
    "text",
    [
        *("d) $5\ne) $6", "Let\nu = 3", "$$\nu = 3\n$$", "x\neq = solve()\neq1 = eq", "a\tto b"),
        *("if x:\n\text = 1", "say\nnothing\nequal", r"2 \times \frac12", "a\tan apple"),
    ],
)
def test_tabs_and_line_ends_are_ordinary_text(text):
    assert require_backslashes(text) is None


def test_a_quoted_cell_may_hold_tabs_and_lines(tmp_path):
    code = "def f():\n\treturn 1"
    for content in (f'prompt\tanswer\n"{code}"\tx\n', f'answer\tprompt\nx\t"{code}"\n'):
        assert rows_of(tmp_path, "code.tsv", content) == [{"prompt": code, "answer": "x"}]


def test_the_digest_is_of_the_rows_and_not_of_the_file(tmp_path):
    for name, content in FILES.items():
        rows_of(tmp_path, name, content)
    assert len({read_mix("custom", str(tmp_path / name)).specs for name in FILES}) == 1


@pytest.mark.parametrize(("prompts", "held_out"), [(1, [0]), (2, [1]), (1000, range(70, 130))])
def test_a_tenth_is_held_out_with_all_its_copies(prompts, held_out):
    rows = [Row(prompt=f"Row{gap}{n}", answer="a") for n in range(prompts) for gap in (" ", "\n")]
    data = Source.store(rows).split()
    train, kept = ({row.prompt[4:] for row in side} for side in (data.train, data.held_out))
    assert len(kept) in held_out and len(train) + len(kept) == prompts


@pytest.mark.parametrize(
    ("env", "data", "message"),
    [
        ("custom", None, "needs your data"),
        ("custom/fuzzy", "sums.jsonl", "choose auto, exact"),
        ("gsm8k", "data/absent.jsonl", "No such file"),
        ("gsm8k", "adders.jsonl", "it needs question"),
        ("sat", "sums.jsonl", "pass --env custom .* leave out --data"),
        ("sat=0", None, "whole number"),
        ("sat,SAT", None, "each once"),
        ("custom,custom", None, "a:custom,b:custom"),
        ("a:custom,b:custom", "custom=sums.jsonl", "only a, b"),
        ("gsm8k,mbpp", "sums.jsonl", "gsm8k=FILE,mbpp=FILE"),
        ("gsm8k", "mbpp=adders.jsonl", "only gsm8k"),
        ("grail.envs.sat:Sat", None, "unknown environment"),
    ],
)
def test_a_bad_choice_is_refused(tmp_path, monkeypatch, env, data, message):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "sums.jsonl", sums())
    write_lines(tmp_path / "adders.jsonl", adders())
    with pytest.raises(ConfigError, match=message):
        read_mix(env, data)


def test_a_float32_answer_is_the_number_that_was_typed(tmp_path):
    table = pyarrow.table(
        {"prompt": ["A tenth?"], "answer": pyarrow.array([0.1], pyarrow.float32())}
    )
    pyarrow.parquet.write_table(table, buffer := io.BytesIO())
    assert rows_of(tmp_path, "narrow.parquet", buffer.getvalue())[0]["answer"] == "0.1"
