"""The part of a model that one rank of a mesh holds, and computes with."""

from dataclasses import replace

from grail.memory.sizes import Shape
from grail.rl.mesh_shape import MeshShape


def computed_part(shape: Shape, mesh: MeshShape, stage: int) -> Shape:
    """Return the shape of what a rank of this stage computes with, once FSDP has gathered it.

    It takes TP to split all of a layer but its experts, as most families' plans do.
    """
    tp, ep, layers = mesh.tp, mesh.ep, -(-(shape.layers - stage) // mesh.pp)
    in_layers = shape.parameters - shape.outside_layers
    outside = shape.outside_layers
    if mesh.pp > 1:  # the first stage has the embedding, and the last the head
        outside = shape.vocabulary * shape.hidden * (stage in (0, mesh.pp - 1))
    experts = shape.in_experts * layers // shape.layers
    dense = (in_layers - shape.in_experts) * layers // shape.layers + outside
    layer_experts = shape.in_layer * shape.in_experts // in_layers
    return replace(
        shape,
        layers=layers,
        attention_layers=-(-shape.attention_layers * layers // shape.layers),
        parameters=dense // tp + experts // ep,
        in_layer=(shape.in_layer - layer_experts) // tp + layer_experts // ep,
        outside_layers=outside // tp,
        in_experts=experts // ep,
        largest_experts=shape.largest_experts // ep,
        largest_tensor=max(shape.largest_experts // ep, shape.largest_tensor // tp),
        is_tied=shape.is_tied and mesh.pp == 1,
        vocabulary=-(-shape.vocabulary // tp),
        mlp=shape.mlp if shape.routed and ep == 1 else shape.mlp // tp,
        queries=shape.queries // tp,
        keys=shape.keys // tp,
        heads=shape.heads // tp,
    )


def held_parameters(part: Shape, mesh: MeshShape) -> int:
    """Count the parameters that a rank keeps of its `computed_part`, between passes."""
    expert_shards = mesh.stage_ranks // mesh.ep if mesh.ep > 1 else mesh.fsdp
    return (part.parameters - part.in_experts) // mesh.fsdp + part.in_experts // expert_shards
