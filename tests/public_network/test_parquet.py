import os
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grail.protocol.errors import MalformedError
from grail.public_network import parquet
from grail.public_network.parquet import decode_parquet, read_parquet
from tests.support.parquet import PARQUET, edited, table


def test_the_public_networks_file_is_read():
    file = read_parquet(PARQUET)
    first = file.rows[0]
    assert (len(file.rows), file.window, file.wallet) == (32, "7204860", first.assignment.hotkey)
    call, evidence = first.episode.call, first.episode.evidence
    assert (call.prompt[:3].tolist(), len(call.prompt), first.fault) == ([86, 17, 19], 5, None)
    assert int.from_bytes(evidence.sketch[:4], "little") == 432
    assert len(evidence.logprobs) == len(call.completion) == len(evidence.sketch) // 4 - 5


def test_a_decoder_that_dies_is_a_refusal(monkeypatch):
    monkeypatch.setattr(parquet, "python_module", lambda *_: [sys.executable, "-c", "exit(1)"])
    with pytest.raises(MalformedError, match="crashed its decoder"):
        read_parquet(PARQUET)


def truncated(path):
    path.write_bytes(PARQUET.read_bytes()[:-500])


def wrong_type(path):
    pq.write_table(table().set_column(0, "window_start", pa.array(["x"] * 32)), path)


def extra_column(path):
    pq.write_table(table().append_column("extra", pa.array([0] * 32)), path)


def missing_column(path):
    pq.write_table(table().drop_columns("nonce"), path)


def null_token(path):
    edited(path, lambda rows: rows[3]["commit"]["tokens"].append(None))


def null_commit(path):
    edited(path, lambda rows: rows[3].update(commit=None))


def deep_json(path):
    edited(path, lambda rows: rows[0]["commit"].update(commitments="[" * 100_000))


def compressed_bomb(path):
    edited(path, lambda rows: rows[0].update(challenge="0" * (64 << 20)))


def dictionary_bomb(path):
    """Small by its own metadata: one stored string, repeated on every row."""
    rows = pa.concat_tables([table()] * 16)
    strings = pa.DictionaryArray.from_arrays([0] * len(rows), ["0" * (30 << 20)])
    rows = rows.set_column(rows.column_names.index("challenge"), "challenge", strings)
    pq.write_table(
        rows, path, compression="zstd", store_schema=False, dictionary_pagesize_limit=1 << 30
    )


def ten_gigabytes(path):
    path.write_bytes(b"PAR1")
    os.truncate(path, 10 * 2**30)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (truncated, "not whole"),
        (wrong_type, "window_start has the wrong type"),
        (extra_column, "'extra' is not part"),
        (missing_column, "nonce is missing"),
        (null_token, r"row 3 has a null or bad value at commit\.tokens"),
        (null_commit, "row 3 has a null"),
        (deep_json, r"commit\.commitments"),
        (compressed_bomb, "bomb"),
        (dictionary_bomb, "bomb"),
        (ten_gigabytes, "over the limit"),
    ],
)
def test_a_hostile_file_is_refused_by_name(tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises(MalformedError, match=message):
        read_parquet(tmp_path / "file")


def test_fuzzed_files_decode_or_are_refused_by_name(tmp_path):
    rng, whole, refused = random.Random(0), PARQUET.read_bytes(), 0
    for _ in range(400):
        data = bytearray(whole)
        for _ in range(3):
            data[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / "file").write_bytes(data)
        try:
            assert decode_parquet(tmp_path / "file", budget=32 << 20).rows
        except MalformedError:
            refused += 1
    assert refused > 100
