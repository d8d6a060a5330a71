"""Verifies fetched samples in batches: many miners' episodes in a pass, with every device busy."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from threading import Semaphore
from typing import Any

import torch

from grail.model.batch import runs_within
from grail.proof.base import Claim
from grail.proof.worker import WorkerError
from grail.runtime.threads import in_background
from grail.validator.sample import GRADING_SECONDS, Sample, SampleResult
from grail.verifier import Checked, Verifier

# A batch's hidden states are all held at once. On a CPU a larger one is no faster.
GPU_BATCH_TOKENS = 32_768
CPU_BATCH_TOKENS = 4096
_BATCH_MINERS = 16  # however few their tokens, since each holds its sampled groups

_Results = list[tuple[Sample, SampleResult]]

log = logging.getLogger(__name__)


def batch_tokens(device: torch.device) -> int:
    """Return the most tokens that a device scores at once, unless one episode has more."""
    return CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS


class Batcher:
    """Gathers samples in the order given, and gives each batch to a free device.

    While a device scores one batch, the next is examined and the one before is graded. One thread
    calls the methods, and `on_result` is called on that thread.
    """

    def __init__(
        self,
        verifiers: Sequence[Verifier],
        has_time: Callable[[], bool],
        on_result: Callable[[Sample, SampleResult], object],
    ) -> None:
        self._verifiers, self._has_time, self._on_result = verifiers, has_time, on_result
        self._tokens = min(batch_tokens(verifier.model.device) for verifier in verifiers)
        self._batch: list[Sample] = []
        self._idle = list(verifiers)
        self._scoring: dict[Future[None], Verifier] = {}
        self._running: set[Future[_Results]] = set()
        # More at once would wait for the same sandboxes, on each other's clocks.
        self._graders = Semaphore(len(verifiers))

    def add(self, sample: Sample) -> None:
        """Take a fetched sample. If it does not fit the batch, first wait to send that off."""
        sample.examine(self._verifiers[0])
        tokens = sum(sum(each.lengths) for each in (*self._batch, sample))
        if tokens > self._tokens or len(self._batch) == _BATCH_MINERS:
            self._send()
        self._batch.append(sample)

    def poll(self) -> None:
        """Hand over the finished results, and send the batch, however small, to an idle device."""
        self._collect()
        if self._has_room():
            self._send()

    def finish(self) -> None:
        """Send what is left, and hand over every result."""
        self._send()
        while self._running:
            self._wait()

    def close(self) -> None:
        """Wait for the devices, since after an error the next attempt uses the same models."""
        wait(self._running)

    def _has_room(self) -> bool:
        return bool(self._idle) and len(self._running) < 2 * len(self._verifiers)

    def _wait(self) -> None:
        futures: list[Future[Any]] = [*self._scoring, *self._running]
        wait(futures, return_when=FIRST_COMPLETED)
        self._collect()

    def _collect(self) -> None:
        self._idle += [self._scoring.pop(each) for each in list(self._scoring) if each.done()]
        for future in [each for each in self._running if each.done()]:
            self._running.remove(future)
            for sample, result in future.result():
                self._on_result(sample, result)

    def _send(self) -> None:
        self._collect()
        while self._batch and not self._has_room():
            self._wait()
        batch, self._batch = self._batch, []
        if batch and not self._has_time():
            batch = [sample for sample in batch if sample.was_late]
        if batch:
            verifier, scored = self._idle.pop(), Future[None]()
            self._scoring[scored] = verifier
            self._running.add(in_background(partial(self._verify, verifier, batch, scored)))

    def _verify(self, verifier: Verifier, batch: list[Sample], scored: Future[None]) -> _Results:
        claims = [claim for sample in batch for claim in sample.claims]
        checked: dict[Claim, Checked] = {}
        try:
            for run in runs_within([n for sample in batch for n in sample.lengths], self._tokens):
                checked |= self._check(verifier, claims[run])
        except WorkerError as error:
            log.error("out of time, so the rest of a batch is undecided: %s", error)
        finally:
            scored.set_result(None)
        # Slow graders in one batch must not add up past the audit's end.
        patience, results = time.monotonic() + GRADING_SECONDS, []
        with self._graders:
            for sample in batch:
                if sample.was_late or time.monotonic() < patience or self._has_time():
                    results.append((sample, sample.conclude(verifier, checked)))
        return results

    def _check(self, verifier: Verifier, claims: Sequence[Claim]) -> dict[Claim, Checked]:
        """Check claims together. If that fails, check them in halves, so that none costs another.

        One that fails alone is left out, and so undecided.
        """
        if not claims:
            return {}
        try:
            results = zip(claims, verifier.check(claims), strict=True)
            return {claim: replace(each, scores=None) for claim, each in results}
        except Exception as error:  # our device failed, in any way: that is nobody's fault
            if isinstance(error, WorkerError) and not self._has_time():
                raise  # each further try would wait for new processes
            if len(claims) == 1:
                log.exception("cannot verify an episode of %s", claims[0].assignment.hotkey)
                return {}
            log.warning("verifying %d episodes in halves, after %.300r", len(claims), error)
        half = len(claims) // 2  # only out here is the failed pass's memory free
        return self._check(verifier, claims[:half]) | self._check(verifier, claims[half:])
