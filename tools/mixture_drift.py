"""Calibrate random mixtures of experts under revision 2, and judge them by their own proposal.

python -m tools.mixture_drift [NAME ...]
"""

import sys
import tempfile
from pathlib import Path

from grail.generate.config import EngineConfig
from grail.ops.calibration import Calibration, calibrate
from grail.trainer.config import RunConfig
from tests.support.models import CPU, write_tiny_model

SHAPE = {"num_hidden_layers": 4, "hidden_size": 128, "initializer_range": 0.1}
MIXTURE = {"family": "qwen3_moe", "norm_topk_prob": True}
MODELS = {
    "dense": {"family": "qwen3", "intermediate_size": 256},
    "8-of-64": {
        **MIXTURE,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 32,
    },
    "2-of-8": {**MIXTURE, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
ROLLOUTS = 576


def measure(model: Path, seed: int, tolerances: dict[str, float]) -> Calibration:
    """Calibrate under these tolerances. Cheats are measured only once there are some."""
    given = {f"tolerance_{name}": value for name, value in tolerances.items()}
    config = RunConfig(
        train_model_id=str(model), env_id="open_ended", gen_max_tokens=64, revision=2, **given
    )
    engine = EngineConfig(pipeline_backend="torch")
    return calibrate(config, engine, CPU, model, ROLLOUTS, seed, cheats=bool(tolerances))


def main() -> None:
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model = write_tiny_model(Path(folder), **SHAPE | MODELS[name])
            proposal = measure(model, 0, {}).tolerances
            print(f"{name}: proposed {proposal}")
            for row in measure(model, 1, proposal).results:
                print(
                    f"  {row.set_up:<24} {row.tokens:>5} tokens, mean margin "
                    f"{row.mean_margin:.4f}, largest {row.margin:.2f}, {row.rejected} of "
                    f"{row.rollouts} rejected, {row.credit_lost:.1%} of credit lost",
                    flush=True,
                )


if __name__ == "__main__":
    main()
