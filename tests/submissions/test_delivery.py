"""Reading whole submissions of format 2, and the trainer's copy of them."""

import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from grail.network.local.store import FolderBucket, FolderStore
from grail.network.wallet import Hotkey
from grail.protocol.commitment import Commitment
from grail.protocol.episode import Call, Episode, Group
from grail.protocol.errors import MissingObjectError, OutageError
from grail.protocol.policy import Market
from grail.protocol.revision import revision_for
from grail.protocol.seeds import Assignment
from grail.runtime.threads import in_parallel
from grail.submissions import copy, delivery
from grail.submissions.copy import Copy, copied_hotkeys, open_copy
from grail.submissions.delivery import Delivery
from grail.submissions.reader import Submission
from grail.submissions.tokens import TokenManifest
from grail.submissions.writer import SubmissionWriter
from tests.support.records import policy

HOTKEY = Hotkey.from_seed(bytes(32))
REVISION = revision_for("mainnet", 2)
MARKET = Market(
    burn=0.9, demand=1, group_size=16, cost_length=1800, audit_tokens=1, outlier_rate=0.001
)
POLICY = policy(revision=2, market=MARKET, context_length=4096)
CONTEXT = SimpleNamespace(
    window=30,
    randomness=bytes(32),
    checkpoint=SimpleNamespace(digest="0" * 64, signed_manifest=bytes(2000)),
    policy=POLICY,
    revision=REVISION,
    constants=REVISION.constants_for(POLICY),
    proof=SimpleNamespace(has_claims=False, version="v6"),
    assignment=lambda hotkey, noise: Assignment(hotkey, 30, bytes(32), "0" * 64, noise),
)


def encoded(number, tokens=10):
    call = Call(np.arange(200, dtype=np.int32), np.full(tokens, 151_935 - number, np.int32))
    group = Group(number, (Episode((call,)),) * 16)
    return number, TokenManifest.encode_group(group), REVISION.group_work(group, POLICY)


class Buckets:
    def __init__(self, root, groups, part_bytes=4 << 20):
        self.miner, self.trainer = FolderStore(root, "a" * 32), FolderStore(root, "b" * 32)
        writer = SubmissionWriter(self.miner, HOTKEY, CONTEXT, "sglang", part_bytes)
        for group in groups:
            writer.add_encoded(*group)
        self.record = Commitment(self.miner.credentials, writer.finish())
        [self.folder] = root.glob("*/submissions/*/*")

    def open(self):
        return Submission.open(self.trainer, HOTKEY.address, self.record, CONTEXT, self.trainer)


@pytest.fixture
def reads(monkeypatch):
    lengths, read_range = [], FolderBucket.read_range

    def noted(bucket, key, offset, length):
        lengths.append(length)
        return read_range(bucket, key, offset, length)

    monkeypatch.setattr(FolderBucket, "read_range", noted)
    return lengths


@pytest.mark.parametrize("groups", [1, 150])
def test_a_submission_takes_under_two_and_a_half_bytes_a_token(tmp_path, groups, reads):
    buckets = Buckets(tmp_path, (encoded(n, 1000) for n in range(groups)))
    assert sum(path.stat().st_size for path in buckets.folder.iterdir()) < 2.5 * groups * 16_000
    (whole := Delivery(buckets.open())).read()
    assert (whole.groups, whole.shortfall) == (groups, None)
    assert len(reads) <= 4 and max(reads) <= delivery.SPAN_BYTES


@pytest.mark.parametrize("seed", range(12))
def test_the_run_ends_at_the_first_lost_group_in_any_layout(tmp_path, monkeypatch, seed):
    rng, groups = random.Random(seed), [encoded(n) for n in (*range(30), 31, 32)]
    monkeypatch.setattr(delivery, "SPAN_BYTES", rng.choice([1, 2000, 10**6]))
    buckets = Buckets(tmp_path, rng.sample(groups, 32), rng.choice([2000, 8000, 10**6]))
    part = rng.choice(sorted(buckets.folder.glob("part-*")))
    whole = part.read_bytes()
    part.write_bytes(whole[: rng.randrange(len(whole) - 1600)] if len(whole) > 1600 else b"")
    left = b"".join(path.read_bytes() for path in buckets.folder.glob("part-*"))
    run = next(number for number, data, _ in groups if data not in left)

    for reader in (
        read := Delivery(buckets.open()),
        copied := Copy(buckets.open(), buckets.trainer),
    ):
        with pytest.raises(OutageError, match=f"group {run} is not"):
            reader.read()
        assert (reader.groups, reader.work) == (run, sum(work for *_, work in groups[:run]))
    part.write_bytes(whole)
    read.read()
    copied.read()
    (alone := Delivery(open_copy(buckets.trainer, HOTKEY.address, CONTEXT))).read()
    assert read.groups == copied.groups == alone.groups == 30
    assert copied_hotkeys(buckets.trainer, 30) == [HOTKEY.address]


@pytest.mark.parametrize(
    ("data", "extra_work", "message"),
    [
        (encoded(2)[1], 1, "its work is"),
        (b"junk", 0, "ends in its header"),
        (bytes(1 << 20), 0, "bytes, over"),
    ],
    ids=["inflated", "junk", "oversized"],
)
def test_a_malformed_group_ends_the_run_for_good(tmp_path, reads, data, extra_work, message):
    groups = [encoded(0), encoded(1), (2, data, encoded(2)[2] + extra_work), encoded(3)]
    buckets = Buckets(tmp_path, groups)
    for reader in (Delivery(buckets.open()), Copy(buckets.open(), buckets.trainer)):
        reader.read()
        assert reader.is_final and reader.groups == 2 and message in reader.shortfall.detail
    assert max(reads) < 4000


def test_a_repeat_reads_only_the_rest(tmp_path, reads):
    reader = Delivery(Buckets(tmp_path, map(encoded, range(5)), part_bytes=1).open())

    def allow_three():
        if len(reads) == 3:
            raise OutageError("out of time")

    with pytest.raises(OutageError, match="out of time"):
        reader.read(allow_three)
    assert reader.groups == 3
    reader.read()
    assert reader.groups == len(reads) == 5


def test_the_trainer_stores_little_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(copy, "_FREE_PADDING", 5000)
    buckets = Buckets(tmp_path, [encoded(0), (9, bytes(100_000), 1), encoded(1)])
    (copied := Copy(buckets.open(), buckets.trainer)).read()
    assert copied.groups == 1 and "padding" in copied.shortfall.detail
    assert sum(buckets.trainer.sizes(f"copies/0000000030/{HOTKEY.address}/").values()) < 5000
    with pytest.raises(MissingObjectError):
        open_copy(
            buckets.trainer, HOTKEY.address, SimpleNamespace(**vars(CONTEXT) | {"window": 60})
        )


def test_manifests_at_their_limit_from_all_256_miners_fit_in_memory(tmp_path):
    """One is parsed at a time, whatever the threads, and what is kept of each is small."""
    _, data, work = encoded(0, 1)
    buckets = Buckets(tmp_path, ((n, data, work) for n in range(18_000)))
    tracemalloc.start()
    opened = in_parallel(lambda _: buckets.open(), range(3), 3)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [submission.credited_groups for submission in opened] == [16_384] * 3
    assert 256 * kept / 3 < 400e6 and peak < 60e6
