"""The memory of each kind of work on a model, counted from the tensors that its code makes.

`grail/bench/memory.py` measures the same work, and a test holds the two together.
"""

from collections import Counter

from grail.memory.parts import computed_part, held_parameters
from grail.memory.plan import Plan
from grail.memory.sizes import Shape, Work
from grail.model.device import DeviceConfig, emulates_bfloat16
from grail.model.head import chunk_rows
from grail.model.scoring import pass_tokens
from grail.model.varlen import QUERY_BLOCK
from grail.rl.config import TrainConfig
from grail.rl.mesh_shape import MeshShape
from grail.rl.optimizer import PIECE
from grail.rl.pipeline import RUN_PER_STAGE

_FP32 = 4
_BF16 = 2
_REFINED_ROWS = 9  # of the head, which a CPU scores again for each token
_SCAN_CHUNK = 64  # a recurrent layer fills each run up to a multiple of this
_SCRATCH_BYTES = 3_000_000  # a CPU upcasts and draws in pieces that stay in its cache


def weights(shape: Shape, device: DeviceConfig, name: str = "weights") -> Plan:
    """Plan a checkpoint that is not trained. On a CPU it stays in its mapped file, if it can."""
    size = device.torch_dtype.itemsize
    if device.device == "cpu" and (size == _BF16 or shape.can_upcast):
        fused = Counter({name: _BF16 * shape.in_experts})  # which are stored one by one
        return Plan(+fused, mapped=_BF16 * (shape.parameters - shape.in_experts))
    own = shape.parameters
    if device.gpus_per_model > 1:  # whole layers are dealt out, and the rest stays together
        own = max(shape.outside_layers, own // device.gpus_per_model + shape.in_layer)
    host = +Counter({"experts, while they load": size * shape.in_experts})
    return Plan(Counter({name: size * own}), Counter(loading=size * shape.largest_tensor), host)


def scoring(shape: Shape, device: DeviceConfig, work: Work) -> Plan:
    """Plan a group's scoring pass, without the weights."""
    size, fed = device.torch_dtype.itemsize, work.fed_tokens
    one_pass = work.cut_to(pass_tokens(device.torch_device))
    state = size * shape.hidden
    layers = _forward(shape, device, one_pass.fed_tokens, one_pass.key_tokens, work)
    if one_pass != work:  # the prompt's keys and values are kept, and earlier passes' results
        layers += size * shape.attention_layers * 2 * shape.keys * work.prompt_tokens
        layers += state * max(0, fed - one_pass.fed_tokens - one_pass.sampled_tokens // 2)
    head = state * fed + max(state * fed, _logits(shape, device, work.sampled_tokens))
    return Plan(working=Counter(scoring=max(layers, head)))


def generating(shape: Shape, device: DeviceConfig, work: Work, groups: int) -> Plan:
    """Plan the embedded engine with this many groups at their full length, without the weights."""
    size = _FP32 if device.device == "cpu" else device.torch_dtype.itemsize
    layer = size * 2 * shape.keys * groups * work.fed_tokens
    prompt = _forward(shape, device, work.prompt_tokens, work.prompt_tokens, work.begun)
    # The cache grows by copying a layer at a time.
    step = max(layer, prompt, _logits(shape, device, groups * work.episodes))
    states = groups * work.episodes * shape.state_bytes
    # A step joins one layer's states, and its formula makes a few more of their size.
    step = max(step, 6 * states // max(1, shape.layers - shape.attention_layers))
    return Plan(working=Counter({"KV cache": shape.attention_layers * layer + states + step}))


def learning(
    shape: Shape,
    device: DeviceConfig,
    work: Work,
    config: TrainConfig,
    ranks: int,
    reference: Shape | None = None,
    teacher: Shape | None = None,
    stage: int | None = None,
) -> Plan:
    """Plan one rank's learner: on this stage of a pipeline, or else on the one that needs most."""
    mesh = MeshShape.of(config, ranks)
    if stage is None:
        given = (shape, device, work, config, ranks, reference, teacher)
        ends = (learning(*given, end) for end in sorted({0, mesh.pp - 1}))
        return max(ends, key=lambda plan: plan.peak(device.device))
    size, is_cpu = device.torch_dtype.itemsize, device.device == "cpu"
    shape, is_sharded = computed_part(shape, mesh, stage), mesh.replica_ranks > 1
    count = _adapter(shape, config.lora_rank) // mesh.fsdp or held_parameters(shape, mesh)
    held, host = Counter[str](), Counter[str]()
    home = host if config.trainer_cpu_offload else held
    home["optimizer"] = 4 * _FP32 * count  # masters, gradients and two moments
    if not is_sharded and (size != _FP32 or (config.trainer_cpu_offload and not is_cpu)):
        held["weights"] = size * count
    named = {"reference": reference, "teacher": teacher}
    scorers = {name: computed_part(each, mesh, stage) for name, each in named.items() if each}
    mapped = 0
    for name, frozen in (scorers | ({"base": shape} if config.lora_rank else {})).items():
        if is_sharded:
            home[name] = (size if name == "base" else _FP32) * held_parameters(frozen, mesh)
        elif size == _FP32 or not is_cpu:
            held[name] = size * frozen.parameters
        else:
            mapped += _BF16 * frozen.parameters
    largest = (config.lora_rank * shape.mlp or shape.largest_tensor) // mesh.fsdp
    piece = min(PIECE, largest)
    update = 0 if config.trainer_cpu_offload and not is_cpu else 2 * largest + 11 * piece
    if config.is_diloco:
        is_pulse = config.strategy == "pulse_diloco"
        host["outer state"] = (2 + is_pulse) * _FP32 * count
        staged = 0 if is_cpu else 3 + is_pulse
        update = max(update, _FP32 * piece * (staged + 1 + 2 * is_pulse))
    passes = _backward(shape, device, work, config, mesh, stage, list(scorers.values()))
    return Plan(held, Counter(step=max(passes, update)), host, mapped)


def _adapter(shape: Shape, rank: int) -> int:
    """Count the parameters of LoRA on all of attention and the MLPs, the most that it has."""
    return (
        rank * shape.layers * (7 * shape.hidden + 2 * (shape.queries + shape.keys) + 3 * shape.mlp)
    )


def _forward(shape: Shape, device: DeviceConfig, tokens: int, key_tokens: int, work: Work) -> int:
    """Return the most that a layer takes without gradients."""
    size = device.torch_dtype.itemsize
    mlp = size * (4 * shape.hidden + 3 * shape.mlp) + _routed(shape, size)
    if size != _FP32 and emulates_bfloat16(device.torch_device):  # products go through fp32
        mlp += _FP32 * shape.hidden + size * shape.mlp
    attention = size * (3 * shape.hidden + 2 * shape.keys) + 2 * (size + _FP32) * shape.queries
    attending = tokens * attention + size * 2 * shape.keys * key_tokens
    recurring = size * 5 * shape.hidden * tokens + shape.recurrent_bytes * work.longest_run
    return max(tokens * mlp, attending + 3 * _scores(shape, device, work), recurring)


def _routed(shape: Shape, size: int) -> int:
    """Return a token's copies for its experts: input, output, reordered, and weighted in fp32."""
    return shape.routed * shape.hidden * (3 * size + _FP32)


def _scores(shape: Shape, device: DeviceConfig, work: Work) -> int:
    """Return one block of attention's scores, in the layers that no kernel serves."""
    keys = work.prompt_tokens + work.completion_tokens
    if shape.has_kernel:
        is_looped = device.device == "cpu" or device.dtype == "float32"
        keys = min(keys, shape.window + QUERY_BLOCK) * (is_looped and 0 < shape.window < keys)
    return _FP32 * shape.heads * min(QUERY_BLOCK, work.longest_run) * keys


def _logits(shape: Shape, device: DeviceConfig, rows: int) -> int:
    """Return what one chunk of the head takes."""
    rows, size = min(rows, chunk_rows(device.torch_device)), device.torch_dtype.itemsize
    logits = rows * shape.vocabulary
    if device.device != "cpu":
        return _FP32 * logits
    is_emulated = size != _FP32 and emulates_bfloat16(device.torch_device)
    refined = rows * _REFINED_ROWS * (_BF16 + 2 * _FP32) * shape.hidden
    return size * logits + max(_FP32 * logits * is_emulated, refined, _SCRATCH_BYTES)


def _backward(
    shape: Shape,
    device: DeviceConfig,
    work: Work,
    config: TrainConfig,
    mesh: MeshShape,
    stage: int,
    scorers: list[Shape],
) -> int:
    """Return the most that a full micro-batch takes, forward and backward."""
    size, is_cpu, hidden = device.torch_dtype.itemsize, device.device == "cpu", shape.hidden
    chunk = work.cut_to(config.trainer_micro_batch_tokens)
    tokens = max(config.trainer_micro_batch_tokens, chunk.fed_tokens)
    sampled = tokens * chunk.sampled_tokens // chunk.fed_tokens
    keys = tokens * chunk.key_tokens // chunk.fed_tokens
    whole_row = size * hidden * (tokens + sampled) * (mesh.cp > 1)  # which the head is dealt from
    tokens, sampled, keys = (-(-count // mesh.cp) for count in (tokens, sampled, keys))
    is_sharded, has_head = mesh.replica_ranks > 1, stage == mesh.pp - 1

    norm = (_FP32 + 2 * size) * hidden
    saved = shape.norms * norm + size * (2 * shape.queries + 4 * shape.mlp)
    saved += size * 2 * shape.routed * hidden
    saved += shape.has_head_norms * (_FP32 + size) * (shape.queries + shape.keys)
    saved += is_cpu * (2 * _FP32 - size) * shape.queries  # whose attention is in fp32
    layer = tokens * saved + keys * 2 * shape.keys * (_FP32 if is_cpu else size)
    if shape.recurrent_bytes:  # which such a layer keeps in place of attention's
        common = shape.norms * norm + size * (4 * shape.mlp + 2 * shape.routed * hidden)
        filled = tokens + tokens * (chunk.episodes + 1) * _SCAN_CHUNK // 2 // chunk.fed_tokens
        recurrent = tokens * common + filled * shape.recurrent_bytes
    else:
        recurrent = layer
    if config.recomputes(device.device):
        kept, again = shape.layers * tokens * size * hidden, max(layer, recurrent)
    else:
        others = shape.layers - shape.attention_layers
        kept, again = shape.attention_layers * layer + max(0, others) * recurrent, 0
    if mesh.pp > 1:  # an earlier stage has more micro-batches under way, and each has buffers
        buffers = RUN_PER_STAGE * mesh.pp * (1 + bool(stage)) * tokens * size * hidden
        kept = kept * (mesh.pp - stage) + buffers

    trained = not config.lora_rank
    head = size * shape.vocabulary * hidden * trained
    at_head = tokens * norm + sampled * (_FP32 + 2 * size) * hidden + head
    at_head += _logits(shape, device, sampled) + (not is_cpu) * _logits(shape, device, sampled) // 2
    at_head = (at_head + whole_row) * has_head
    in_layer = (
        again + tokens * size * 2 * (shape.mlp + hidden) + size * shape.mlp * hidden * trained
    )
    in_layer += tokens * _routed(shape, size) + 6 * _scores(shape, device, chunk)
    in_layer += size * shape.largest_experts * trained
    # A tied head's gradient waits for the embedding's, and FSDP's for the end of the pass.
    in_layer += head * (shape.is_tied or is_sharded) * has_head
    at_end = head * (1 + shape.is_tied)
    for reference in scorers:
        scored = max(
            _forward(reference, device, tokens, keys, chunk), _logits(shape, device, sampled)
        )
        gathered = size * (reference.outside_layers + 3 * reference.in_layer) * is_sharded
        at_head = max(at_head, tokens * (norm + 2 * size * hidden) + scored + gathered)
    if not is_sharded:
        # A CPU adds a gradient to its fp32 sum through a copy.
        copy = _FP32 * shape.vocabulary * hidden * (is_cpu and size != _FP32 and trained)
        return max(kept + max(at_head, in_layer, head + copy), at_end + copy)
    # FSDP gathers the next layer early, and reduces the last one's gradient in fp32.
    outside, reduced = size * shape.outside_layers, _FP32 + _FP32 // mesh.fsdp
    in_layer += (2 * size + _FP32 * trained) * shape.in_layer
    at_end = trained * max(2 * outside + at_end - head, (size + reduced) * shape.outside_layers)
    return max(outside + kept + max(at_head + size * shape.in_layer, in_layer), at_end)
