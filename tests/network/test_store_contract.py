from concurrent.futures import ThreadPoolExecutor

import pytest

from grail.protocol.errors import MalformedError, MissingObjectError, ProtocolViolationError


@pytest.fixture
def store(world):
    return world.join("writer").store


@pytest.fixture
def bucket(world, store):
    """The writer's bucket, as another node sees it."""
    return world.join("reader").store.open(store.credentials)


def test_others_read_what_was_written(store, bucket, tmp_path):
    (tmp_path / "up").write_bytes(b"0123456789")
    store.upload("a/b/file", tmp_path / "up")
    store.write("a/c", b"")
    store.write("ab/c", b"")
    bucket.download("a/b/file", tmp_path / "down", limit=10)
    assert (tmp_path / "down").read_bytes() == bucket.read("a/b/file", limit=10) == b"0123456789"
    ranges = [bucket.read_range("a/b/file", offset, 4) for offset in (2, 8, 2**52)]
    assert ranges == [b"2345", b"89", b""]
    assert bucket.keys("a/") == ["a/b/file", "a/c"]
    assert bucket.keys("none/") == []
    assert [bucket.sizes(p) for p in ("a/", "a/b/", "none/")] == [{"a/c": 0}, {"a/b/file": 10}, {}]
    assert bucket.modified("a/b/file") <= bucket.modified("a/c")


def test_an_object_over_the_limit_is_refused(store, bucket, tmp_path):
    store.write("big", bytes(11))
    with pytest.raises(MalformedError, match="limit"):
        bucket.read("big", limit=10)
    with pytest.raises(MalformedError, match="limit"):
        bucket.download("big", tmp_path / "down", limit=10)


def test_a_deleted_object_is_missing(store, bucket):
    store.write("a/b", b"x")
    for _ in range(2):
        store.delete("a/b")
    with pytest.raises(MissingObjectError):
        bucket.read("a/b", limit=10)


def test_a_reader_never_sees_half_an_object(world, store, bucket):
    versions = [bytes([n]) * 300_000 for n in range(2)]
    store.write("key", versions[0])
    with ThreadPoolExecutor() as thread:
        turns = range(1, world.rewrites)
        writing = thread.submit(lambda: [store.write("key", versions[n % 2]) for n in turns])
        while not writing.done():
            assert bucket.read("key", 10**6) in versions
        writing.result()
    assert bucket.read("key", 10**6) == versions[turns[-1] % 2]


@pytest.mark.parametrize("key", ["../x", "/etc/x", "a/../../x", "", "a//b"])
def test_a_key_cannot_leave_the_bucket(store, key):
    with pytest.raises(ProtocolViolationError):
        store.write(key, b"x")
