"""What the subnet's owner chooses, and the policy that follows from it."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from grail.checkpoint.weights import Weights
from grail.envs.mix import Mix
from grail.envs.task import Task
from grail.model.files import CONFIG_FILE, TOKENIZER_FILES, read_json, resolve_model
from grail.model.tokenizer import Tokenizer
from grail.protocol.episode import ProofVersion
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import Policy, Sampling, ThinkingMode, Tolerances
from grail.protocol.schema import describe
from grail.runtime.files import expand_home


@dataclass(frozen=True)
class Recipe:
    origin: str | int | None  # a model's name or folder, a window of ours, or the announced run
    env: Mix
    sampling: Sampling
    thinking_mode: ThinkingMode
    proof: ProofVersion
    tolerances: Tolerances
    max_context: int
    keep_checkpoints: int
    announced_run: str | None = None  # for the last kind of origin

    @cached_property
    def run_id(self) -> str:
        """Another origin starts a new run. A folder counts by its content, wherever it lies."""
        if self.origin is None and self.announced_run:
            return self.announced_run
        if isinstance(self.origin, str) and expand_home(self.origin).is_dir():
            folder = resolve_model(self.origin)
            files = ((folder / name).read_bytes() for name in (CONFIG_FILE, "tokenizer.json"))
            return tagged_hash("run", Weights.open(folder).hash(), *files).hex()[:16]
        return tagged_hash("run", str(self.origin).lower()).hex()[:16]

    def side_files(self, folder: Path) -> dict[str, bytes]:
        """What is published beside the weights of the model in `folder`."""
        # The tokenizer's files keep their exact bytes, which the policy's digest covers.
        files = {n: (folder / n).read_bytes() for n in TOKENIZER_FILES if (folder / n).exists()}
        config = read_json(folder / CONFIG_FILE) | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
        return files | self.env.files() | {CONFIG_FILE: json.dumps(config, indent=2).encode()}

    def policy(self, folder: Path, revision: int) -> Policy:
        """The policy for the model in `folder`, refused here if miners could not work under it."""
        model_context = read_json(folder / CONFIG_FILE).get("max_position_embeddings")
        try:
            policy = Policy(
                run_id=self.run_id,
                revision=revision,
                proof=self.proof,
                envs=self.env.specs,
                sampling=self.sampling,
                context_length=min(
                    self.max_context,
                    model_context if isinstance(model_context, int) else self.max_context,
                ),
                thinking_mode=self.thinking_mode,
                tolerances=self.tolerances,
                tokenizer_digest=Tokenizer(folder).digest,
            )
        except ValidationError as error:
            raise ConfigError(describe(error)) from None
        task = Task.open(policy, folder)
        for env in task.envs:
            task.prompt_of(env, lambda attempt: attempt, "train")
        return policy
