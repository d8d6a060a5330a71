"""Each hostile submission gets a named rejection, and the other miner is judged as usual."""

import gzip
import os
import random
import re
import struct
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load, save

from grail.network.signed import Envelope
from grail.protocol.commitment import SealKind
from grail.protocol.errors import MalformedError, UnknownRevisionError
from grail.protocol.hashing import tagged_hash
from grail.submissions.proved import ProvedManifest
from grail.submissions.tokens import TokenManifest
from grail.submissions.writer import sign_group
from tests.support.net import Net, with_episode

TEN_GB = 10 * 2**30


def column(name, change):
    return lambda data: save(load(data) | {name: change(load(data).get(name))})


def encoded(miner, context, group):
    assignment = miner.writer(context).assignment
    return ProvedManifest.encode_group(
        sign_group(miner.subnet.hotkey, context.proof, assignment, group)
    )


def audited(net):
    tracemalloc.start()
    report = net.report(net.validator())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6
    honest = net.audit_of(report, "honest")
    assert honest.credit == (honest.work or 32) and not honest.shortfall
    return report


def judged(net):
    return net.audit_of(audited(net), "hostile")


def reseal(net, miner, edit):
    """Sign and seal an edited manifest."""
    [path] = net.folder.glob(f"store/*/submissions/{miner.subnet.hotkey.address}/*/manifest.json")
    body = edit(Envelope.decode(path.read_bytes()).body)
    envelope = Envelope(miner.subnet.hotkey.sign(tagged_hash(ProvedManifest.KIND, body)), body)
    path.write_bytes(envelope.encode())
    miner.subnet.commit(replace(miner.subnet.own_seal(SealKind.SUBMISSION), digest=envelope.digest))
    return path


@pytest.fixture
def work(net):
    net.miner("honest").mine(30)
    return net.honest_work("hostile")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "not a whole"),
        (column("tokens", lambda c: c.astype(np.float32)), "tokens is not a vector of I32"),
        (column("surprise", lambda _: np.zeros(1)), "columns"),
        (column("rewards", lambda c: c[:0]), "rewards has 0 slots"),
        (column("prompt", lambda c: c[:0]), "prompt is empty"),
        (lambda _: gzip.compress(bytes(50 << 20)), "header is over"),
        (column("sketches", lambda _: np.zeros(1 << 20, np.uint8)), "bytes, over"),
    ],
    ids=["truncated", "wrong type", "extra column", "null", "no prompt", "bomb", "oversized"],
)
def test_a_hostile_group(net, work, damage, message):
    miner, context, groups = work
    writer = miner.writer(context)
    writer.add_encoded(0, damage(encoded(miner, context, groups[0])))
    miner.seal(context, writer)
    failure = judged(net).failure
    assert failure.check == "format" and message in failure.detail


@pytest.mark.parametrize(
    ("change", "check"),
    [
        (lambda e: {"logprobs": e.evidence.logprobs * np.nan}, "logprobs"),
        (lambda e: {"reward": float("inf")}, "reward"),
        (lambda e: {"completion": np.full_like(e.call.completion, 2**31 - 1)}, "tokens"),
        (lambda e: {"sketch": b"\xff" * len(e.evidence.sketch)}, "sketch"),
    ],
)
def test_hostile_values(net, work, change, check):
    miner, context, groups = work
    net.submit(miner, context, [with_episode(groups[0], 0, **change(groups[0].episodes[0]))])
    assert check in {breach.check for breach in judged(net).breaches()}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda body: body[:-5], "malformed"),
        (lambda body: body.replace(b'"groups":[', b'"groups":[' + b"{}," * 80_000), "values"),
        (lambda body: body.replace(b'"number":1', b'"number":2'), "seal claims 2 groups"),
        (lambda body: body.replace(b'"number":0', b'"number":null'), "number"),
        (lambda body: body.replace(b'"number":0', b'"number":NaN'), "number"),
        (lambda body: body.replace(b'"number":0', b'"number":1'), "listed twice"),
        (lambda body: body.replace(b'"part":0', b'"part":"../x"'), "part"),
        (lambda body: body.replace(b'"format":1', b'"format":2'), "format"),
        (lambda body: body.replace(b'"v6"', b'"v1"'), "refused"),
        (lambda body: body.replace(b'"v6"', b'"v5"'), "not v6"),
        (lambda body: re.sub(rb'"offset":\d+', b'"offset":0', body), "shares bytes"),
        (lambda body: body.replace(b'"offset":0', b'"offset":9007199254740991'), "not the one"),
    ],
)
def test_a_hostile_manifest(net, work, edit, message):
    miner, context, groups = work
    net.submit(miner, context, groups)
    reseal(net, miner, edit)
    audit = judged(net)
    assert audit.credit == 0 and message in audit.void.detail


def test_a_ten_gigabyte_manifest(net, work):
    net.submit(*work)
    os.truncate(reseal(net, work[0], lambda body: body), TEN_GB)
    assert "over its limit" in judged(net).void.detail


def test_a_ten_gigabyte_part_claimed_as_one_group(net, work):
    miner, context, groups = work
    net.submit(miner, context, groups[:1])
    length = len(encoded(miner, context, groups[0]))
    path = reseal(net, miner, lambda b: b.replace(b'"length":%d' % length, b'"length":2147483647'))
    os.truncate(path.with_name("part-0000.bin"), TEN_GB)
    assert "2,147,483,647 bytes, over" in judged(net).failure.detail


def test_fuzzed_documents_parse_or_are_refused_by_name(net, work):
    _, context, _ = work
    net.submit(*work)
    report = net.report(net.validator())
    [path] = net.folder.glob(f"store/*/submissions/{net.address('hostile')}/*/manifest.json")
    samples = {
        ProvedManifest: Envelope.decode(path.read_bytes()).body,
        type(context.checkpoint.manifest): context.checkpoint.manifest.model_dump_json().encode(),
        type(report): report.model_dump_json().encode(),
    }
    rng, splices = (
        random.Random(0),
        [b"null", b"-1", b"1e999", b"[]", b"{}", b'"', b"\xff", b"9" * 30, b""],
    )
    for kind, body in samples.items():
        refused = 0
        for _ in range(2000):
            at = rng.randrange(len(body))
            try:
                assert (
                    type(
                        kind.parse(body[:at] + rng.choice(splices) + body[at + rng.randrange(4) :])
                    )
                    is kind
                )
            except (MalformedError, UnknownRevisionError) as error:
                refused += len(str(error)) < 400
        assert refused > 1500


class TestFormat2:
    @pytest.fixture
    def net(self, tmp_path, tiny, provers):
        return Net(tmp_path, tiny, provers, revision=2, group_size=2)

    @staticmethod
    def blob(prompt=1, tokens=1, calls=1, bits=1):
        """Two slots of zeros."""
        call = struct.pack("<BI16sI", 0, prompt, bytes(16), tokens)
        data = struct.pack("<B3H", bits, 2, calls, calls) + call * 2 * calls
        return data + bytes(-(-2 * calls * tokens * bits // 8))

    def test_hostile_submissions(self, net):
        """They share one window, which is far quicker than one each."""
        net.miner("honest").mine(30)
        _, context, [group, *_] = net.honest_work("source")
        true, length = TokenManifest.encode_group(group), context.policy.context_length
        groups = {
            "stated number of tokens": (true[:-1], None),
            "its work is": (true, 2**38 - 1),
            "slots, not 2": (gzip.compress(bytes(1000)), None),
            "bytes, over": (bytes(1 << 20), None),
            "more tokens than": (self.blob(tokens=20 * length), None),
            "longer than the model's context": (self.blob(prompt=2**20), "true"),
            "outside the vocabulary": (self.blob(bits=24)[:-6] + b"\xff" * 6, "true"),
            "not the calls that its problem makes": (self.blob(calls=3), "true"),
            "not the problem that its seed gives": (true, "true"),
        }
        edits = {
            "values": (b'"groups":[', b'"groups":[' + b"{}," * 80_000),
            "work: Input should be greater": (b'"work":1', b'"work":0'),
            "work: Field required": (b',"work":1', b""),
            "format is not this revision's": (b'"format":2', b'"format":1'),
            "not the one that was sealed": (b'"offset":0', b'"offset":9007199254740991'),
            "over its limit": (b'"groups":[', b'"groups":[' + b" " * (4 << 20)),
        }
        messages = {f"hostile-{n}": message for n, message in enumerate([*groups, *edits])}
        for name, message in messages.items():
            miner, (data, work) = net.miner(name), groups.get(message, (true, None))
            if work == "true":
                work = context.revision.group_work(
                    TokenManifest.decode_group(0, data, 2), context.policy
                )
            writer = miner.writer(context)
            writer.add_encoded(0, data, work or 1)
            miner.seal(context, writer)
            if message in edits:
                reseal(net, miner, lambda body, m=message: body.replace(*edits[m]))

        report = audited(net)
        for name, message in messages.items():
            audit = net.audit_of(report, name)
            assert audit.credit == audit.share == 0
            assert any(message in breach.detail for breach in audit.breaches()), message
