"""A real validator's window on a full subnet, with a model that costs next to nothing."""

import os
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
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.proof.v6 import make_sketch
from grail.protocol.commitment import Seal, SealKind
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Call, Episode, Evidence, Group
from grail.protocol.hashing import sha256_hex
from grail.protocol.seeds import beacon_round, challenge_randomness
from grail.protocol.verdict import Outcome
from grail.reports import read_report
from grail.submissions.manifest import MANIFEST_FILE, GroupEntry, part_name, submission_prefix
from grail.submissions.proved import ProvedManifest
from grail.submissions.writer import PART_BYTES, sign_group
from grail.telemetry.events import Events
from grail.trainer.run import Run
from grail.validator.history import History
from grail.validator.validator import Validator
from grail.window import WindowContext

_WINDOW = MAINNET.window_blocks
_STATE = torch.arange(1.0, 33.0)
_WORD = 2


class _ConstantModel(LanguageModel):
    """Always predicts one word, so honest episodes need no engine."""

    def load(self, folder: Path) -> None:
        pass

    @property
    def head(self) -> Tensor:
        return torch.eye(8)[_WORD, :, None] * torch.ones(len(_STATE))

    @property
    def context_length(self) -> int:
        return 2**20

    def hidden_states(self, input_ids: Tensor, position_ids: Tensor, attend: Attend) -> Tensor:
        return _STATE.expand(*input_ids.shape, -1)


def measure_scale(scratch: Path, run: Run, miners: int) -> Figures:
    """Time the audit of a window in which this many miners have sealed the cap.

    That includes the constant model's scoring and a simple grader, so it errs on the high side.
    """
    network = StandInNetwork(scratch, run, miners)
    subnet, ledger = network.trainer, network.ledger
    ledger.advance(_WINDOW)
    feed = CheckpointFeed(subnet, CheckpointCache(scratch / "cache"))
    context = WindowContext.open(subnet, feed, _WINDOW)

    # Only here can the challenge be known early. It spares us making the groups that go unread.
    block = ledger.block(_WINDOW + MAINNET.challenge_offset)
    pulse = ledger.derive("beacon", beacon_round(block.timestamp + MAINNET.challenge_delay_seconds))
    challenge = challenge_randomness(block.hash, pulse)
    revision, cap = context.revision, MAINNET.group_cap
    sizes = revision.audit_sizes({hotkey.address: cap for hotkey in network.others}, context.policy)
    for hotkey in network.others:
        work, size = [MAINNET.group_size] * cap, sizes[hotkey.address]
        sample = revision.audit_sample(challenge, hotkey.address, work, size, context.policy)
        _submit(network.connect(hotkey), scratch / "store", context, list(sample))
    ledger.advance(_WINDOW + MAINNET.audit_offset)

    with closing(History(scratch / "history.sqlite", MAINNET)) as history:
        model = _ConstantModel(DeviceConfig(device="cpu", dtype="float32"))
        started = time.perf_counter()
        Validator(subnet, feed, [model], history, Events(scratch)).validate(_WINDOW)
        seconds = time.perf_counter() - started
    report = read_report(subnet.store, subnet.hotkey.address, _WINDOW)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "overhead_s": seconds,
        "peak_memory_bytes": peak * (1 if sys.platform == "darwin" else 1024),
        "miners": len(report.miners),
        "tokens": context.policy.sampling.max_tokens,
        "claimed_rollouts": sum(audit.claimed for audit in report.miners),
        "accepted": sum(audit.count(Outcome.ACCEPTED) for audit in report.miners),
        "audited": sum(len(audit.verdicts) for audit in report.miners),
    }


def _submit(subnet: Subnet, store: Path, context: WindowContext, sampled: list[int]) -> None:
    """Seal a manifest at the cap, with parts of full size whose unsampled groups are holes."""
    task, assignment = context.task, context.assignment(subnet.hotkey.address, "sglang")
    length = task.policy.sampling.max_tokens
    tokens, sketch = np.full(length, _WORD, np.int32), make_sketch(_STATE.expand(length, -1))
    evidence = Evidence(np.zeros(length, np.float32), sketch)
    prefix, blobs = submission_prefix(assignment.hotkey, _WINDOW), {}
    for number in sampled:
        prompt = task.assigned_prompt(assignment, number)
        episode = Episode((Call(prompt.tokens, tokens),), evidence=evidence)
        graded = replace(episode, reward=task.grade(prompt, episode).reward)
        group = Group(number, (graded,) * MAINNET.group_size)
        blobs[number] = ProvedManifest.encode_group(
            sign_group(subnet.hotkey, context.proof, assignment, group)
        )
    entries = _write_parts(store / subnet.store.credentials.account / prefix, blobs)
    envelope = ProvedManifest(
        hotkey=assignment.hotkey,
        window=_WINDOW,
        checkpoint=assignment.checkpoint,
        randomness=assignment.randomness.hex(),
        noise=assignment.noise,
        proof=context.proof.version,
        groups=tuple(entries),
    ).sign(subnet.hotkey)
    subnet.store.write(prefix + MANIFEST_FILE, envelope.encode())
    subnet.commit(Seal(SealKind.SUBMISSION, _WINDOW, envelope.digest, MAINNET.group_cap))


def _write_parts(folder: Path, blobs: dict[int, bytes]) -> list[GroupEntry]:
    """Lay out the cap's groups as a miner does, in sparse files that hold only `blobs`."""
    hole = bytes(max(map(len, blobs.values())))
    hole_hash, per_part = sha256_hex(hole), -(-PART_BYTES // len(hole))
    folder.mkdir(parents=True)
    entries = []
    for part, first in enumerate(range(0, MAINNET.group_cap, per_part)):
        with (folder / part_name(part)).open("wb") as file:
            for number in range(first, min(first + per_part, MAINNET.group_cap)):
                offset = file.tell()
                if data := blobs.get(number):
                    file.write(data)
                else:
                    file.seek(len(hole), os.SEEK_CUR)
                length, digest = file.tell() - offset, sha256_hex(data) if data else hole_hash
                entries.append(
                    GroupEntry(
                        number=number, part=part, offset=offset, length=length, sha256=digest
                    )
                )
            file.truncate()
    return entries
