"""Train on many meshes of real gloo processes, and compare each with one process and with its plan.

Run `python -m tools.mesh_check [gradients] [families] [memory]` from the repository's root. It
prints a line for each case, and exits 1 if any is out of tolerance.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from grail.rl.distributed import WorkerGroup
from grail.rl.workers import open_workers
from tests.support.mesh import MEMORY_TOLERANCE, TOLERANCE, degrees, errors, memory
from tests.support.models import CPU

_RECOMPUTED = {"trainer_activation_checkpointing": True}
_LORA = {"lora_rank": 4}
# By part and by the number of ranks: a model and its settings. What degrees leave goes to FSDP.
_CASES = {
    "gradients": {
        2: [
            *(
                (model, degrees(**{k: 2}))
                for model in ("dense", "tied")
                for k in ("tp", "cp", "pp")
            ),
            ("qwen3_moe", degrees(ep=2)),
            ("qwen3_moe", degrees(ep=2, tp=2)),
            ("tied", degrees(tp=2) | _LORA),
        ],
        4: [
            ("dense", degrees(tp=2)),
            ("qwen3_moe", degrees(ep=2)),
            ("tied", degrees(tp=2) | {"trainer_cpu_offload": True}),
            ("dense", degrees(cp=4) | {"trainer_objective": "gspo"}),
            ("dense", degrees(tp=2, cp=2) | _RECOMPUTED),
            ("tied", degrees(pp=2, tp=2)),
            ("dense", degrees(pp=2, cp=2) | {"trainer_objective": "grpo"}),
            ("tied", degrees(pp=2) | _RECOMPUTED),
            ("deep", degrees(pp=4)),
            ("dense", degrees(tp=2) | {"dist_strategy": "ddp"}),
            ("qwen3_moe", degrees(ep=4, tp=2) | _RECOMPUTED),
            ("qwen3_moe", degrees(ep=2, tp=2)),
            ("qwen3_moe", degrees(ep=2, cp=2)),
            ("qwen3_moe", degrees(ep=2, pp=2)),
            ("dense", degrees(tp=2, pp=2) | _LORA),
            ("qwen3_moe", degrees(ep=2, cp=2) | _LORA),
        ],
    },
    "families": {
        2: [
            *(
                (family, degrees(**{kind: 2}))
                for family in ("gemma3_text", "granite", "gpt_oss", "deepseek_v3", "qwen3_5_text")
                for kind in ("tp", "cp", "pp")
            ),
            *((family, degrees(ep=2)) for family in ("gpt_oss", "deepseek_v3", "mixtral")),
        ],
    },
    "memory": {
        1: [("dense", {}), ("experts", {})],
        2: [
            *(
                ("dense", settings)
                for settings in ({}, degrees(tp=2), degrees(cp=2), degrees(pp=2))
            ),
            *(("experts", settings) for settings in ({}, degrees(ep=2))),
        ],
        4: [("dense", degrees(tp=2)), ("dense", degrees(tp=2, pp=2)), ("experts", degrees(ep=2))],
    },
}


def _check(part: str, workers: WorkerGroup) -> Iterator[bool]:
    for model, settings in _CASES[part].get(workers.world.size, ()):
        with tempfile.TemporaryDirectory() as folder:
            if part == "memory":
                planned, peak = memory(workers, model, Path(folder), settings)
                is_right = abs(planned / peak - 1) < MEMORY_TOLERANCE
                found = f"planned {planned / 1e6:.1f} MB, measured {peak / 1e6:.1f}"
            else:
                of_loss, of_gradient = errors(workers, model, Path(folder), settings)
                is_right = of_loss < TOLERANCE and of_gradient < TOLERANCE
                found = f"loss and metrics {of_loss:.0e}, gradient {of_gradient:.0e}"
        named = " ".join(f"{name}={value}" for name, value in settings.items())
        verdict = "ok  " if is_right else "FAIL"
        print(f"{verdict} {workers.world.size} ranks, {model} {named}: {found}", flush=True)
        yield is_right


def main(parts: list[str]) -> int:
    if unknown := set(parts) - _CASES.keys():
        sys.exit(f"{min(unknown)} is not one of {', '.join(_CASES)}")
    results: list[bool] = []
    for ranks in sorted({ranks for part in parts for ranks in _CASES[part]}):
        with open_workers(CPU, ranks) as workers:
            for part in parts:
                results += _check(part, workers)
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(_CASES)))
