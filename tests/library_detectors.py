"""Tiny detectors of transformers, saved as its repositories are."""

import torch

RESNET = dict(
    model_type="rt_detr_resnet", embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4,
    layer_type="basic", out_indices=[2, 3, 4],
)  # fmt: skip
HGNET = dict(
    model_type="hgnet_v2", stem_channels=[3, 8, 8], stage_in_channels=[8, 8, 8, 16],
    stage_mid_channels=[4] * 4, stage_out_channels=[8, 8, 16, 16], hidden_sizes=[8, 8, 16, 16],
    stage_num_blocks=[1] * 4, stage_numb_of_layers=[1] * 4, out_indices=[2, 3, 4],
)  # fmt: skip
SIZES = dict(
    d_model=16, num_queries=12, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=16,
    decoder_ffn_dim=16, encoder_attention_heads=2, decoder_attention_heads=2,
)  # fmt: skip
HYBRID = dict(
    SIZES, encoder_hidden_dim=16, encoder_in_channels=[8, 16, 16], decoder_in_channels=[16] * 3,
    num_denoising=4,
)  # fmt: skip
CONFIGS = {
    "detr": dict(SIZES, backbone_config=RESNET),
    "rt_detr_v2": dict(HYBRID, backbone_config=RESNET),
    "d_fine": dict(HYBRID, backbone_config=HGNET, max_num_bins=8, depth_mult=0.34),
}
CLASSES = ("cat", "dog", "bird", "fish", "frog")


def library_detector(kind, **changes):
    """In eval mode, with weights under which its outputs depend on the image."""
    import transformers

    torch.manual_seed(0)
    names = dict(id2label=dict(enumerate(CLASSES)))
    config = transformers.CONFIG_MAPPING[kind](**{**CONFIGS[kind], **names, **changes})
    model = transformers.AutoModelForObjectDetection.from_config(config)
    for name, values in model.state_dict().items():
        if name.endswith("weight") and values.ndim > 1:
            torch.nn.init.kaiming_normal_(values, a=0.5)
        elif name.endswith("weight"):
            values.uniform_(0.8, 1.2)
    return model.eval()
