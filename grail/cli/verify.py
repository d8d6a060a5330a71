"""`grail verify`: reads the file first, since a bad one should be refused before a model loads."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grail.cli.settings import Settings
from grail.model.files import resolve_model
from grail.protocol.errors import ConfigError, GrailError
from grail.public_network.parquet import MAGIC, read_parquet
from grail.submissions.format import MANIFEST_FILE
from grail.telemetry.logs import printable

if TYPE_CHECKING:
    from grail.model.tokenizer import Tokenizer
    from grail.ops.offline.results import RolloutResult


def run_verify(
    settings: Settings, file: Path, model: str, policy: Path | None, challenge: bytes, as_json: bool
) -> bool:
    """Whether nothing failed. Whatever keeps us from an answer is a `ConfigError`."""
    try:
        report = _verify(settings, file, model, policy, challenge)
    except ConfigError:
        raise
    except (GrailError, OSError) as error:
        raise ConfigError(f"cannot verify {file}: {error}") from None
    if as_json:
        print(json.dumps(report))
    else:
        sys.stdout.writelines(f"{printable(line)}\n" for line in _lines(report))
    return not report["failures"]


def _verify(
    settings: Settings, file: Path, model_name: str, policy: Path | None, challenge: bytes
) -> dict[str, Any]:
    if file.is_dir():
        file = file / MANIFEST_FILE
    elif file.match("part-*.bin"):
        file = file.with_name(MANIFEST_FILE)
    with file.open("rb") as opened:
        parquet = read_parquet(file) if opened.read(len(MAGIC)) == MAGIC else None

    from grail.model.device import choose_placement
    from grail.model.language_model import LanguageModel
    from grail.ops.offline.inputs import gather_inputs
    from grail.ops.offline.own import OwnSubmission
    from grail.ops.offline.results import count_outcomes
    from grail.public_network.submission import PublicSubmission

    submission = PublicSubmission(parquet) if parquet else OwnSubmission.read(file)
    folder = resolve_model(model_name, needs_tokenizer=False)
    inputs = gather_inputs(submission, folder, policy)
    # On a CPU, fp32 adds no drift of our own, and it is what the public network uses there.
    dtype = "float32" if (settings.device, settings.dtype) == ("cpu", "auto") else settings.dtype
    model = LanguageModel(choose_placement(settings.device, dtype, settings.threads))
    model.placement.apply()
    model.load(folder)
    results = list(submission.verify(model, inputs.rules, challenge))
    return {
        "rollouts": len(results),
        "checks": count_outcomes(results, submission.checks),
        "failures": [f for result in results for f in _failures(result, inputs.tokenizer)],
        "notes": inputs.notes,
    }


def _failures(result: "RolloutResult", tokenizer: "Tokenizer | None") -> Iterable[dict[str, Any]]:
    for breach in filter(None, result.findings.values()):
        yield {
            "group": result.group,
            "slot": result.slot,
            **breach.model_dump(exclude={"conclusive"}),
            "message": str(breach),
            "text": result.excerpt(breach, tokenizer),
        }


def _lines(report: dict[str, Any]) -> Iterable[str]:
    for failure in report["failures"]:
        where = "" if failure["position"] is None else f", at token {failure['position']}"
        yield f"group {failure['group']} slot {failure['slot']}: {failure['message']}{where}"
        if failure["text"]:
            yield f"    {failure['text']}"
    yield f"{'check':<14}{'passed':>8}{'failed':>8}{'not run':>9}"
    for check, count in report["checks"].items():
        yield f"{check:<14}{count['passed']:>8}{count['failed']:>8}{count['skipped']:>9}"
    for note in report["notes"]:
        yield f"note: {note}"
    failed = len({(failure["group"], failure["slot"]) for failure in report["failures"]})
    yield f"{failed} of {report['rollouts']} rollouts failed a check."
