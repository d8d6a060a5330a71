import json
from typing import Literal

import pytest
from bittensor.wallet import Wallet

from grail.checkpoint.manifest import CheckpointManifest
from grail.network.signed import Document, Envelope
from grail.network.wallet import is_signed_by, load_hotkey, write_hotkey
from grail.protocol.errors import ConfigError, MalformedError, UnknownRevisionError
from grail.protocol.hashing import tagged_hash
from grail.reports import Report
from grail.submissions.proved import ProvedManifest


class Note(Document):
    KIND = "note"
    MAX_BYTES = 1 << 24
    format: Literal[1] = 1
    text: str


class Memo(Note):
    KIND = "memo"


@pytest.fixture
def alice(tmp_path):
    return write_hotkey(tmp_path, "w", "alice", b"a" * 32)


def test_a_wallet_made_by_the_sdk_signs(tmp_path):
    wallet = Wallet("cold", "hot", path=str(tmp_path)).create_new_hotkey(suppress=True)
    signature = load_hotkey(tmp_path, "cold", "hot").sign(b"m")
    address = wallet.hotkey.ss58_address
    assert is_signed_by(address, b"m", signature)
    assert not is_signed_by(address, b"n", signature)
    assert not is_signed_by(address, b"m", signature[:-1])
    assert not is_signed_by("no address", b"m", signature)


def test_unusable_wallets_are_named(tmp_path):
    Wallet("cold", "ed", path=str(tmp_path)).create_new_hotkey(suppress=True, crypto_type=0)
    (tmp_path / "cold" / "hotkeys" / "junk").write_text("{")
    for name, message in [("ed", "not sr25519"), ("junk", "cannot open"), ("none", "cannot open")]:
        with pytest.raises(ConfigError, match=message):
            load_hotkey(tmp_path, "cold", name)


def test_a_document_is_plain_json_with_a_stable_id(alice):
    note = Note(hotkey=alice.address, window=30, text="hello")
    envelope = note.sign(alice)
    assert json.loads(envelope.encode())["body"]["text"] == "hello"
    assert Note.open(envelope.encode(), alice.address, 30, note.sign(alice).digest) == note


def test_a_document_holds_only_for_its_signer_window_kind_and_bytes(alice, tmp_path):
    bob = write_hotkey(tmp_path, "w", "bob", b"b" * 32)
    note = Note(hotkey=alice.address, window=30, text="hello")
    data = note.sign(alice).encode()
    for kind, arguments, message in [
        (Note, (data.replace(b"hello", b"jello"), alice.address, 30), "not signed"),
        (Note, (data, bob.address, 30), "not signed"),
        (Memo, (data, alice.address, 30), "not signed"),
        (Note, (data, alice.address, 60), "window 30"),
        (Note, (note.sign(bob).encode(), bob.address, 30), "is that of"),
        (Note, (data, alice.address, 30, "0" * 64), "on chain"),
        (Note, (data[:100], alice.address, 30), "not a signed"),
    ]:
        with pytest.raises(MalformedError, match=message):
            kind.open(*arguments)


@pytest.mark.parametrize(
    ("body", "error"),
    [(b'{"format":2,"new":1}', UnknownRevisionError), (b"[" * 100_000, MalformedError)],
    ids=["later format", "deep nesting"],
)
def test_signed_bodies_that_we_cannot_read(alice, body, error):
    data = Envelope(alice.sign(tagged_hash("note", body)), body).encode()
    with pytest.raises(error):
        Note.open(data, alice.address, 30)


@pytest.mark.parametrize("other", [Memo, CheckpointManifest, ProvedManifest, Report])
def test_a_kind_that_gains_a_format_leaves_the_others_refusing_it(alice, other):
    class LaterNote(Note):
        format: Literal[1, 2] = 2

    for version in (1, 2):
        note = LaterNote(format=version, hotkey=alice.address, window=30, text="hello")
        assert LaterNote.open(note.sign(alice).encode(), alice.address, 30) == note
    with pytest.raises(UnknownRevisionError, match="note format 3 is unknown: upgrade"):
        LaterNote.parse(b'{"format":3}')

    body = note.sign(alice).body.replace(b'"format":2', b'"format":3')
    data = Envelope(alice.sign(tagged_hash(other.KIND, body)), body).encode()
    with pytest.raises(UnknownRevisionError, match=f"{other.KIND} format 3 is unknown: upgrade"):
        other.open(data, alice.address, 30)
