"""Makes and scores the problems of `reasoning-gym`."""

from typing import Any

import reasoning_gym

from .channel import Channel
from .worker import forbid_eval


def generate(request: dict[str, Any], _: Channel) -> dict[str, str]:
    """Return the question and the answer that a task has for a seed."""
    entry = _dataset(request)[0]
    return {"question": entry["question"], "answer": str(entry["answer"])}


def is_correct(request: dict[str, Any], _: Channel) -> bool:
    """Return whether an answer has the full score. Merely holding the right one earns a part."""
    dataset = _dataset(request)
    entry = dataset[0]
    forbid_eval()
    try:
        return bool(dataset.score_answer(request["answer"], entry) >= 1)
    except Exception:  # noqa: BLE001 (its scorers raise whatever their parsing of an answer does)
        return False


def _dataset(request: dict[str, Any]) -> Any:
    return reasoning_gym.create_dataset(request["task"], size=1, seed=request["seed"])
