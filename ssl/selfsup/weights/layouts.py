"""How other libraries name the same tensors.

A layout is a list of (their name, our name) for modules or tensors, with # for a block's number.
The first entry that fits a key wins, and a key that none fits keeps its name.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Layout = list[tuple[str, str]]
State = dict[str, Tensor]

# nn.Sequential(*list(resnet.children())[:-1]), as in lightly's examples.
RESNET_SEQUENTIAL: Layout = [
    ("0", "conv1"),
    ("1", "bn1"),
    *((f"{3 + n}", f"layer{n}") for n in range(1, 5)),
]

RESNET_DETECTRON2: Layout = [("stem.conv1.norm", "bn1"), ("stem.conv1", "conv1")]
RESNET_TRANSFORMERS: Layout = [
    ("embedder.embedder.convolution", "conv1"),
    ("embedder.embedder.normalization", "bn1"),
]
for _n in range(1, 5):
    _ours, _d2, _hf = f"layer{_n}.#", f"res{_n + 1}.#", f"encoder.stages.{_n - 1}.layers.#"
    for _k in range(1, 4):
        RESNET_DETECTRON2 += [
            (f"{_d2}.conv{_k}.norm", f"{_ours}.bn{_k}"),
            (f"{_d2}.conv{_k}", f"{_ours}.conv{_k}"),
        ]
        RESNET_TRANSFORMERS += [
            (f"{_hf}.layer.{_k - 1}.convolution", f"{_ours}.conv{_k}"),
            (f"{_hf}.layer.{_k - 1}.normalization", f"{_ours}.bn{_k}"),
        ]
    RESNET_DETECTRON2 += [
        (f"{_d2}.shortcut.norm", f"{_ours}.downsample.1"),
        (f"{_d2}.shortcut", f"{_ours}.downsample.0"),
    ]
    RESNET_TRANSFORMERS += [
        (f"{_hf}.shortcut.convolution", f"{_ours}.downsample.0"),
        (f"{_hf}.shortcut.normalization", f"{_ours}.downsample.1"),
    ]


def _convnext(ends: Layout, block: str, down: str, names: str) -> Layout:
    """`block` and `down` have {} for a stage's number, and `names` are a block's five parts."""
    parts = list(zip(names.split(), ("layer_scale", "block.0", "block.2", "block.3", "block.5")))
    layout = ends + [(down.format(n), f"features.{2 * n}") for n in range(1, 4)]
    for n in range(4):
        layout += [(f"{block.format(n)}.#.{a}", f"features.{2 * n + 1}.#.{b}") for a, b in parts]
    return layout


CONVNEXT_TIMM = _convnext(
    [("stem", "features.0"), ("head.norm", "classifier.0")],
    "stages.{}.blocks",
    "stages.{}.downsample",
    "gamma conv_dw norm mlp.fc1 mlp.fc2",
)
CONVNEXT_TRANSFORMERS = _convnext(
    [
        ("embeddings.patch_embeddings", "features.0.0"),
        ("embeddings.layernorm", "features.0.1"),
        ("layernorm", "classifier.0"),
    ],
    "encoder.stages.{}.layers",
    "encoder.stages.{}.downsampling_layer",
    "layer_scale_parameter dwconv layernorm pwconv1 pwconv2",
)
CONVNEXT_DINOV3 = _convnext(
    [("stages.0.downsample_layers", "features.0"), ("layer_norm", "classifier.0")],
    "stages.{}.layers",
    "stages.{}.downsample_layers",
    "gamma depthwise_conv layer_norm pointwise_conv1 pointwise_conv2",
)


def _blocks(theirs: str, names: Mapping[str, str]) -> Layout:
    return [(f"{theirs}.{name}", f"blocks.#.{ours}") for name, ours in names.items()]


VIT_TORCHVISION: Layout = [
    ("conv_proj", "patch_embed.proj"),
    ("class_token", "cls_token"),
    ("encoder.pos_embedding", "pos_embed"),
    ("encoder.ln", "norm"),
    *_blocks(
        "encoder.layers.encoder_layer_#",
        {
            "ln_1": "norm1",
            "ln_2": "norm2",
            "self_attention.in_proj_weight": "attn.qkv.weight",
            "self_attention.in_proj_bias": "attn.qkv.bias",
            "self_attention.out_proj": "attn.proj",
            "mlp.0": "mlp.fc1",
            "mlp.3": "mlp.fc2",
            "mlp.linear_1": "mlp.fc1",  # in torchvision's published weights
            "mlp.linear_2": "mlp.fc2",
        },
    ),
]

VIT_OPENMMLAB: Layout = [
    ("patch_embed.projection", "patch_embed.proj"),
    ("ln1", "norm"),
    *_blocks(
        "layers.#",
        {
            "ln1": "norm1",
            "ln2": "norm2",
            "attn": "attn",
            "ffn.layers.0.0": "mlp.fc1",
            "ffn.layers.1": "mlp.fc2",
        },
    ),
]

# timm's names are ours. DINOv2's own code adds these, and may group its blocks in chunks.
VIT_AUTHORS: Layout = [
    ("register_tokens", "reg_token"),
    *_blocks("blocks.#", {"mlp.w12": "mlp.fc1", "mlp.w3": "mlp.fc2"}),
]

# transformers' models keep query, key and value apart, and DINOv3 the gate too: see `join`.
_EMBEDDINGS: Layout = [
    ("embeddings.cls_token", "cls_token"),
    ("embeddings.mask_token", "mask_token"),
    ("embeddings.register_tokens", "reg_token"),
    ("embeddings.position_embeddings", "pos_embed"),
]
_DINO_BLOCK = {
    "norm1": "norm1",
    "norm2": "norm2",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}
_ENCODER: Layout = [
    *_EMBEDDINGS,
    ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
    ("layernorm", "norm"),
    *_blocks(
        "encoder.layer.#", {"attention.output.dense": "attn.proj", "attention.attention": "attn"}
    ),
]
VIT_DINOV2 = _ENCODER + _blocks("encoder.layer.#", {**_DINO_BLOCK, "mlp": "mlp"})
VIT_DINOV2_GATED = (
    _blocks("encoder.layer.#", {"mlp.weights_in": "mlp.fc1", "mlp.weights_out": "mlp.fc2"})
    + VIT_DINOV2
)
VIT_TRANSFORMERS = _ENCODER + _blocks(
    "encoder.layer.#",
    {
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    },
)
VIT_DINOV3: Layout = [
    *_EMBEDDINGS,
    ("embeddings.patch_embeddings", "patch_embed.proj"),
    *_blocks(
        "layer.#",
        {
            **_DINO_BLOCK,
            "attention.q_proj": "attn.query",
            "attention.k_proj": "attn.key",
            "attention.v_proj": "attn.value",
            "attention.o_proj": "attn.proj",
            "mlp.gate_proj": "mlp.gate",
            "mlp.up_proj": "mlp.fc1",
            "mlp.down_proj": "mlp.fc2",
        },
    ),
]


def join(state: State, parts: Sequence[str], whole: str) -> None:
    """Stack the linear layers named `parts` into one, in place. A bias that is left out is zero."""
    first = f".{parts[0]}.weight"
    for block in [key.removesuffix(first) for key in state if key.endswith(first)]:
        if all(f"{block}.{part}.weight" in state for part in parts):
            weights = [state.pop(f"{block}.{part}.weight") for part in parts]
            zeros = weights[0].new_zeros(len(weights[0]))
            biases = [state.pop(f"{block}.{part}.bias", zeros) for part in parts]
            state[f"{block}.{whole}.weight"] = torch.cat(weights)
            state[f"{block}.{whole}.bias"] = torch.cat(biases)


def split(state: State, whole: str, parts: Sequence[str]) -> None:
    """The reverse of `join`."""
    for key in [key for key in state if f".{whole}." in key]:
        for part, piece in zip(parts, state.pop(key).chunk(len(parts))):
            state[key.replace(whole, part)] = piece.clone()


def to_ours(state: Mapping[str, Tensor], layout: Layout) -> State:
    rules = [
        (re.compile(re.escape(old).replace(r"\#", r"(\d+)") + r"(?=\.|$)"), new.replace("#", r"\1"))
        for old, new in layout
    ]

    def rename(key: str) -> str:
        for pattern, new in rules:
            if found := pattern.match(key):
                return found.expand(new) + key[found.end() :]
        return key

    return {rename(key): value for key, value in state.items()}


def to_theirs(state: Mapping[str, Tensor], layout: Layout) -> State:
    return to_ours(state, [(ours, theirs) for theirs, ours in layout])
