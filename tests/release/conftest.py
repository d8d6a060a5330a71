import json

import pytest

from tests.support.models import write_tiny_model
from tests.support.release import RELEASES, unpack


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    return {n: unpack(commit, tmp_path_factory.mktemp("release")) for n, commit in RELEASES.items()}


@pytest.fixture(scope="session", params=RELEASES)
def released(request, releases):
    return releases[request.param]


@pytest.fixture(scope="session")
def quiz(tmp_path_factory):
    """Settings under which a tiny model's rewards differ, since some of its tokens are answers."""
    folder = tmp_path_factory.mktemp("quiz")
    file = write_tiny_model(folder / "model") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    words = tokenizer["model"]["vocab"]
    for number, word in enumerate(list(words)[-16:]):
        words[f"<SOLUTION>{number}</SOLUTION>"] = words.pop(word)
    file.write_text(json.dumps(tokenizer))
    rows = (f"What is {'the ' * (n // 8)}{'last ' * (n % 8)}word?,{n % 16}\n" for n in range(40))
    (folder / "quiz.csv").write_text("prompt,answer\n" + "".join(rows))
    return {
        "GRAIL_TRAIN_MODEL_ID": str(folder / "model"),
        "GRAIL_ENV_ID": "custom",
        "GRAIL_ENV_DATA": str(folder / "quiz.csv"),
        "GRAIL_DEVICE": "cpu",
        "GRAIL_DTYPE": "float32",  # in bf16, releases differ by rounding
        "GRAIL_THREADS": "1",
        "GRAIL_GEN_MAX_TOKENS": "12",
        "GRAIL_GEN_TEMPERATURE": "1",
        "GRAIL_TRAINER_LR": "1e-3",
        "GRAIL_TRAINER_WARMUP_STEPS": "0",
        "GRAIL_TRAINER_SAVE_STEPS": "1",
        "GRAIL_TRAINER_MAX_USES": "2",
        "GRAIL_TRAINER_EVAL_WINDOWS": "1",
        "GRAIL_TRAINER_EVAL_PROBLEMS": "2",
    }
