"""Show how far drift, quantisation and a wrong tensor stand from a trainer's logprobs.

python -m tools.canary
"""

from grail.model.canary import TEXT, Canary
from grail.model.files import resolve_model
from grail.model.language_model import StreamedModel
from grail.model.tokenizer import Tokenizer
from grail.ops.scenarios import Numerics
from grail.trainer.config import RunConfig
from grail.trainer.run import Run
from tests.support.models import CPU, SMOL

if __name__ == "__main__":
    folder, trainers = resolve_model(SMOL), StreamedModel()
    policy = Run.of(
        RunConfig(train_model_id=SMOL, env_id="open_ended", revision=2, gen_max_tokens=16)
    ).policy(folder)
    trainers.load(folder)
    canary = Canary.of(trainers, Tokenizer(folder).encode(TEXT), policy)
    print(f"the limit: {canary.limit:.2f}")
    for numerics in (Numerics(), *(Numerics(weights=name) for name in ("int8", "fp8", "int4"))):
        print(f"{numerics}: {canary.difference(numerics.load(folder, CPU)):.2f}")
    for name in ("20.self_attn.o_proj", "10.mlp.down_proj"):
        model = Numerics().load(folder, CPU)
        weight = model.module.get_parameter(f"model.layers.{name}.weight")
        weight.data = weight.data.flip(0)
        print(f"{name} reversed: {canary.difference(model):.2f}")
