"""A real validator's window on a full subnet, with a model that costs next to nothing."""

import resource
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from grail.bench.stand_in import StandInNetwork
from grail.bench.timing import Figures
from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.model.attention import Attend
from grail.model.device import DeviceConfig
from grail.model.head import LogitTransform
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.proof.v6 import make_sketch
from grail.protocol.commitment import Seal, SealKind
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Call, Episode, Evidence, Group
from grail.protocol.hashing import sha256_hex
from grail.protocol.seeds import Assignment, beacon_round, challenge_randomness
from grail.protocol.verdict import Outcome
from grail.reports import read_report
from grail.submissions import FORMATS
from grail.submissions.manifest import MANIFEST_FILE, GroupEntry, part_name, submission_prefix
from grail.submissions.writer import PART_BYTES, sign_group
from grail.telemetry.events import Events
from grail.trainer.run import Run
from grail.validator.history import History
from grail.validator.validator import Validator
from grail.window import WindowContext

_WINDOW = MAINNET.window_blocks
_STATE = torch.arange(1.0, 33.0)
_WORD = 2
_LAST_ID = 151_935  # of Qwen's vocabulary


class _ConstantModel(LanguageModel):
    """Always predicts one word, so honest episodes need no engine."""

    logit_transform = LogitTransform()

    def load(self, folder: Path) -> None:
        pass

    @property
    def head(self) -> Tensor:
        return torch.eye(8)[_WORD, :, None] * torch.ones(len(_STATE))

    @property
    def context_length(self) -> int:
        return 2**20

    def hidden_states(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attend: Attend,
        features: Tensor | None = None,
    ) -> Tensor:
        return _STATE.expand(*input_ids.shape, -1)


def measure_scale(scratch: Path, run: Run, miners: int) -> Figures:
    """Time the audit of a window in which this many miners have each sealed revision 1's cap.

    That includes the constant model's scoring and any grading, so it errs on the high side.
    """
    network = StandInNetwork(scratch, run, miners)
    subnet, ledger = network.trainer, network.ledger
    ledger.advance(_WINDOW)
    feed = CheckpointFeed(subnet, CheckpointCache(scratch / "cache"))
    context = WindowContext.open(subnet, feed, _WINDOW)

    # Only here can the challenge be known early. It spares us making the groups that go unaudited.
    block = ledger.block(_WINDOW + MAINNET.challenge_offset)
    pulse = ledger.derive("beacon", beacon_round(block.timestamp + MAINNET.challenge_delay_seconds))
    challenge = challenge_randomness(block.hash, pulse)
    claims = {hotkey.address: MAINNET.group_cap for hotkey in network.others}
    sizes = context.revision.audit_sizes(claims, context.policy)
    stored = sum(
        _submit(
            network.connect(hotkey), scratch / "store", context, challenge, sizes[hotkey.address]
        )
        for hotkey in network.others
    )
    ledger.advance(_WINDOW + MAINNET.audit_offset)

    with closing(History(scratch / "history.sqlite", MAINNET)) as history:
        model = _ConstantModel(DeviceConfig(device="cpu", dtype="float32"))
        started = time.perf_counter()
        Validator(subnet, feed, [model], history, Events(scratch)).validate(_WINDOW)
        seconds = time.perf_counter() - started
    report = read_report(subnet.store, subnet.hotkey.address, _WINDOW)
    claimed, tokens = sum(a.claimed for a in report.miners), context.policy.sampling.max_tokens
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "overhead_s": seconds,
        "peak_memory_bytes": peak * (1 if sys.platform == "darwin" else 1024),
        "miners": len(report.miners),
        "tokens": tokens,
        "bytes_per_token": stored / (claimed * tokens),
        "claimed_rollouts": claimed,
        "paid_in_full": sum(bool(a.credit) and not any(a.breaches()) for a in report.miners),
        "accepted": sum(audit.count(Outcome.ACCEPTED) for audit in report.miners),
        "audited": sum(len(audit.verdicts) for audit in report.miners),
    }


def _submit(
    subnet: Subnet, store: Path, context: WindowContext, challenge: bytes, budget: int
) -> int:
    """Seal a manifest and parts of full size, and return the bytes of such a submission.

    Only the sampled groups are true. The others are one filler, with a large vocabulary's tokens.
    """
    revision, policy = context.revision, context.policy
    kind = FORMATS[revision.submission_format]
    assignment = context.assignment(subnet.hotkey.address, "sglang")
    tokens = np.full(policy.sampling.max_tokens, _LAST_ID, np.int32)
    first = _true_group(subnet, context, assignment, 0)
    episodes = [replace(e, calls=(replace(e.call, completion=tokens),)) for e in first.episodes]
    filler = kind.encode_group(Group(0, tuple(episodes)))
    work = [revision.group_work(first, policy)] * MAINNET.group_cap
    blobs: dict[int, bytes] = {}
    # The sample depends on each group's work, which depends on its prompt.
    while (
        new := revision.audit_sample(challenge, assignment.hotkey, work, budget, policy).keys()
        - blobs.keys()
    ):
        for number in new:
            group = _true_group(subnet, context, assignment, number)
            blobs[number], work[number] = (
                kind.encode_group(group),
                revision.group_work(group, policy),
            )
    prefix = submission_prefix(assignment.hotkey, _WINDOW)
    folder = store / subnet.store.credentials.account / prefix
    places = _write_parts(folder, blobs, filler, revision.pays_for_delivery)
    envelope = kind(
        format=revision.submission_format,
        hotkey=assignment.hotkey,
        window=_WINDOW,
        checkpoint=assignment.checkpoint,
        randomness=assignment.randomness.hex(),
        noise=assignment.noise,
        proof=context.proof.version,
        groups=tuple(map(kind.entry, places, work)),
    ).sign(subnet.hotkey)
    subnet.store.write(prefix + MANIFEST_FILE, envelope.encode())
    subnet.commit(Seal(SealKind.SUBMISSION, _WINDOW, envelope.digest, MAINNET.group_cap))
    return len(envelope.encode()) + len(filler) * len(places)


def _true_group(
    subnet: Subnet, context: WindowContext, assignment: Assignment, number: int
) -> Group:
    task, length = context.task, context.policy.sampling.max_tokens
    prompt, size = task.assigned_prompt(assignment, number), context.constants.group_size
    episode = Episode((Call(prompt.tokens, np.full(length, _WORD, np.int32)),))
    if not context.proof.has_claims:
        return Group(number, (episode,) * size)
    evidence = Evidence(np.zeros(length, np.float32), make_sketch(_STATE.expand(length, -1)))
    episode = replace(episode, evidence=evidence, reward=task.grade(prompt, episode).reward)
    return sign_group(subnet.hotkey, context.proof, assignment, Group(number, (episode,) * size))


def _write_parts(
    folder: Path, blobs: dict[int, bytes], filler: bytes, is_read: bool
) -> list[GroupEntry]:
    """Lay out the cap's groups as a miner does, with the filler only if it will be read."""
    filler_hash, per_part = sha256_hex(filler), -(-PART_BYTES // len(filler))
    folder.mkdir(parents=True)
    entries = []
    for part, first in enumerate(range(0, MAINNET.group_cap, per_part)):
        with (folder / part_name(part)).open("wb") as file:
            for number in range(first, min(first + per_part, MAINNET.group_cap)):
                offset, data = file.tell(), blobs.get(number, filler)
                if number in blobs or is_read:
                    file.write(data)
                file.seek(offset + len(data))
                digest = sha256_hex(data) if number in blobs else filler_hash
                entries.append(
                    GroupEntry(
                        number=number, part=part, offset=offset, length=len(data), sha256=digest
                    )
                )
            file.truncate()
    return entries
