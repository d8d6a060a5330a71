"""The teacher of on-policy distillation, and what it must share with its student."""

from pathlib import Path

from tokenizers import Tokenizer

from grail.model.files import CONFIG_FILE, read_json, resolve_model, text_config
from grail.protocol.errors import ConfigError
from grail.rl.config import TrainConfig

_REMEDY = "set GRAIL_TEACHER_MODEL_ID to a model of the student's family"


def resolve_teacher(config: TrainConfig, student: Path, context_length: int) -> Path | None:
    """Return the teacher's folder, if there is one. It must be able to score any episode."""
    if not config.teacher_model_id:
        return None
    teacher = resolve_model(config.teacher_model_id)
    # The teacher reads the student's own ids, so templates and stop tokens play no part.
    ours, theirs = _vocabulary(student), _vocabulary(teacher)
    if ours != theirs:
        first = min(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n))
        raise ConfigError(
            f"the teacher's tokenizer is not the student's: id {first} is "
            f"{theirs.get(first)!r:.40} there, and {ours.get(first)!r:.40} here: {_REMEDY}"
        )
    own, other = (text_config(read_json(folder / CONFIG_FILE)) for folder in (student, teacher))
    # A student can draw an id that only pads its vocabulary.
    if other["vocab_size"] < own["vocab_size"]:
        raise ConfigError(
            f"the teacher has {other['vocab_size']} embeddings, and the student draws from "
            f"{own['vocab_size']}: {_REMEDY}"
        )
    if (longest := other["max_position_embeddings"]) < context_length:
        raise ConfigError(
            f"the teacher reads {longest:,} tokens, and an episode may have {context_length:,}: "
            "lower GRAIL_TRAINER_MAX_LENGTH"
        )
    return teacher


def _vocabulary(folder: Path) -> dict[int, str]:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
    return {number: token for token, number in tokenizer.get_vocab().items()}
