"""R2's rules, seen in our requests, and a store that misbehaves."""

import math
import random
from itertools import pairwise

import pytest

from grail.network.live.store import S3Store, Service
from grail.protocol.commitment import ReadCredentials
from grail.protocol.errors import ConfigError, MissingObjectError, OutageError
from tests.support.live.s3 import Fault

PART = 5 << 20
R2_CUT_OFF = 400, "ClientDisconnect"
CONTENT = random.Random(0).randbytes(2 * PART + 1000)


def open_store(live, timeout=20):
    public = ReadCredentials(live.minio.new_bucket(), *live.minio.keys["read"])
    service = Service(live.proxy.url, None, False, timeout, part_bytes=PART)
    return S3Store(service, public, *live.minio.keys["write"])


@pytest.fixture
def store(live):
    return open_store(live)


@pytest.fixture
def large(tmp_path):
    (tmp_path / "large").write_bytes(CONTENT)
    return tmp_path / "large"


def seen(live, method, part=""):
    return [r for r in live.proxy.seen if r.method == method and part in r.path]


def test_parts_are_equal_and_carry_no_checksum_that_r2_refuses(live, store, large):
    live.proxy.faults += [Fault("PUT", "large", 500), Fault("PUT", "large", R2_CUT_OFF)]
    store.upload("large", large)
    store.write("small", b"x")
    sizes = {r.query["partNumber"][0]: r.size for r in seen(live, "PUT", "large")}
    assert sizes == {"1": PART, "2": PART, "3": 1000}
    assert store.read("large", len(CONTENT)) == CONTENT
    for request in live.proxy.seen:
        assert not [name for name in request.headers if "checksum" in name or "trailer" in name]
        assert "aws-chunked" not in request.headers.get("content-encoding", "")


def test_a_failed_upload_leaves_no_parts(live, store, large):
    live.proxy.faults.append(Fault("PUT", "partNumber=2", 400))
    with pytest.raises(OutageError, match="400"):
        store.upload("large", large)
    assert "uploadId" in seen(live, "DELETE")[0].query
    with pytest.raises(MissingObjectError):
        store.modified("large")


def test_one_key_is_written_once_a_second_even_by_retries(live, store):
    live.proxy.faults.append(Fault("PUT", "key", 429))
    store.write("key", b"1")
    store.write("key", b"2")
    gaps = [b.time - a.time for a, b in pairwise(seen(live, "PUT"))]
    assert len(gaps) == 2 and min(gaps) >= 1


def test_a_cut_download_resumes_where_it_stopped(live, store, large, tmp_path):
    store.upload("large", large)
    live.proxy.faults.append(Fault("GET", "large", "cut", times=3))
    store.download("large", tmp_path / "copy", len(CONTENT))
    assert (tmp_path / "copy").read_bytes() == CONTENT
    starts = [int(r.headers["range"][6:].partition("-")[0]) for r in seen(live, "GET")]
    assert len(starts) == len(set(starts)) == 6 and {0, PART, 2 * PART} < set(starts)
    assert all("if-match" in request.headers for request in seen(live, "GET"))


def test_a_listing_follows_its_pages(live, store):
    # MinIO's pages are as short as a client asks for, as R2's may be unasked.
    events = store._client._boto.meta.events
    events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    keys = [f"many/{n}" for n in range(5)]
    for key in keys:
        store.write(key, b"")
    assert store.keys("many/") == keys
    assert len(seen(live, "GET")) == 3


@pytest.mark.parametrize("kind", [429, 500, 503, "cut"])
def test_a_passing_fault_is_retried(live, store, kind):
    store.write("key", b"content")
    live.proxy.faults.append(fault := Fault("GET", "key", kind, times=2))
    assert store.read_range("key", 1, 4) == b"onte" and not fault.times


@pytest.mark.parametrize(
    ("kind", "message"),
    [("trickle", "trickles"), ("silent", "Timeout"), (403, "403"), (500, "500")],
)
def test_a_lasting_fault_is_an_outage_that_quotes_no_key(live, tmp_path, kind, message):
    store = open_store(live, timeout=1)
    store.write("key", bytes(10_000))
    live.proxy.faults.append(Fault("GET", "key", kind, times=math.inf))
    with pytest.raises(OutageError, match=message) as outage:
        store.download("key", tmp_path / "copy", 10_000)
    assert not isinstance(outage.value, MissingObjectError) and not live.leaks(str(outage.value))


@pytest.mark.parametrize("keys", [("", ""), ("a/b,c=", "%\\")])
def test_odd_keys_on_chain_are_only_an_outage(live, store, keys):
    store.write("key", b"x")
    with pytest.raises(OutageError):
        store.open(ReadCredentials(store.credentials.account, *keys)).read("key", 1)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (["s3:GetObject", "s3:PutObject"], "can write"),
        (["s3:GetObject", "s3:DeleteObject"], "can write"),
        (["s3:ListBucket"], "cannot read"),
    ],
)
def test_keys_that_do_more_or_less_than_read_never_reach_the_chain(live, actions, message):
    key_id, secret = live.minio.new_keys(*actions)
    node = live.join("a", 0, r2_read_access_key_id=key_id, r2_read_secret_access_key=secret)
    with pytest.raises(ConfigError, match=message):
        node.commit(None)
    assert not live.chain.calls and not live.minio.objects(live.buckets["a"])


def test_only_a_refusal_proves_that_keys_cannot_write(live):
    node = live.join("a", 0)
    live.proxy.faults.append(Fault("PUT", "by-reader", 400))
    with pytest.raises(OutageError):
        node.commit(None)
    assert not live.chain.calls
    node.commit(None)
    published = node.own_commitment().credentials
    assert (published.key_id, published.secret) == live.minio.keys["read"]


def test_each_r2_account_is_read_at_its_own_host():
    ours, theirs = "a" * 32, "b" * 32
    for endpoint, host in [
        (None, f"https://{theirs}.r2.cloudflarestorage.com"),
        (
            f"https://{ours}.r2.cloudflarestorage.com/x",
            f"https://{theirs}.r2.cloudflarestorage.com",
        ),
        ("http://127.0.0.1:9000", "http://127.0.0.1:9000"),
    ]:
        assert Service(endpoint, None, False, 1).url(theirs) == host
