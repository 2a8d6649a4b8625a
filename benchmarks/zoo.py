"""The zoo: small models of many real architectures. make_zoo.py exports them."""

# ruff: noqa: C408 - a configuration reads best as keywords.
from __future__ import annotations

from collections.abc import Callable

import torch
import transformers as tf
from torch import Tensor, nn
from torch.nn import functional as F

Draw = Callable[[], dict[str, Tensor]]


class Yolo(nn.Module):
    """Split-and-concatenate blocks, pyramid pooling, and YOLOv8's decoding of boxes."""

    def __init__(self) -> None:
        super().__init__()

        def conv(a: int, b: int, k: int = 3, s: int = 1) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(a, b, k, s, k // 2, bias=False), nn.BatchNorm2d(b), nn.SiLU()
            )

        self.stem = nn.Sequential(conv(3, 16, 3, 2), conv(16, 32, 3, 2), conv(32, 64, 3, 2))
        self.inner, self.merge, self.down = conv(32, 32), conv(96, 64, 1), conv(64, 64, 3, 2)
        self.pyramid, self.neck = conv(256, 64, 1), conv(128, 64)
        self.heads = nn.ModuleList(nn.Conv2d(64, 64 + 20, 1) for _ in range(2))

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self.stem(pixel_values).chunk(2, 1)
        fine = self.merge(torch.cat([a, b, b + self.inner(b)], 1))
        pools = [self.down(fine)]
        pools += [F.max_pool2d(pools[0], k, 1, k // 2) for k in (5, 9, 13)]
        coarse = self.pyramid(torch.cat(pools, 1))
        maps = self.neck(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1)), coarse
        bins, classes = torch.cat(
            [head(m).flatten(2) for head, m in zip(self.heads, maps, strict=True)], 2
        ).split([64, 20], 1)
        near, far = (
            (bins.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2).chunk(2, 1)
        )
        grids = [
            torch.meshgrid(
                *(torch.arange(int(n)).float() + 0.5 for n in m.shape[2:]), indexing="ij"
            )
            for m in maps
        ]
        anchors = torch.cat([torch.stack(grid).flatten(1) for grid in grids], 1)
        return torch.cat([anchors + (far - near) / 2, near + far], 1), classes.sigmoid()


class UNet(nn.Module):
    """A diffusion U-Net: GroupNorm, a sinusoidal time step, and attention in the middle."""

    def __init__(self) -> None:
        super().__init__()

        def block(a: int, b: int) -> nn.Module:
            return nn.Sequential(nn.GroupNorm(8, a), nn.SiLU(), nn.Conv2d(a, b, 3, padding=1))

        self.first, self.time, self.down = (
            nn.Conv2d(4, 32, 3, padding=1),
            nn.Linear(32, 32),
            nn.Conv2d(32, 64, 3, 2),
        )
        self.a, self.b, self.c, self.last = (
            block(32, 32),
            block(64, 64),
            block(96, 32),
            block(32, 4),
        )
        self.norm, self.attention = (
            nn.GroupNorm(8, 64),
            nn.MultiheadAttention(64, 2, batch_first=True),
        )

    def forward(self, sample: Tensor, step: Tensor) -> Tensor:
        angles = (500 + 100 * step) * torch.exp(-9.21 * torch.arange(16) / 16)
        x = self.first(sample)
        skip = x + self.a(
            x + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        )
        x = self.down(F.pad(skip, (0, 1, 0, 1)))
        rows = self.norm(x).flatten(2).transpose(1, 2)
        x = x + self.b(x) + self.attention(rows, rows, rows)[0].transpose(1, 2).reshape(x.shape)
        return self.last(self.c(torch.cat([F.interpolate(x, scale_factor=2), skip], 1)))


class Crnn(nn.Module):
    """A reader of text lines: convolutions, a bidirectional LSTM, a GRU, and CTC's scores."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.BatchNorm2d(32), nn.PReLU(32), nn.MaxPool2d(2, (2, 1), (0, 1)), nn.AvgPool2d((4, 2)),
        )  # fmt: skip
        self.lstm, self.gru, self.head = (
            nn.LSTM(64, 48, bidirectional=True),
            nn.GRU(96, 64),
            nn.Linear(64, 37),
        )

    def forward(self, line: Tensor) -> Tensor:
        return self.head(
            self.gru(self.lstm(self.convs(line).flatten(1, 2).permute(2, 0, 1))[0])[0]
        ).log_softmax(2)


def hf(name: str, **config: object) -> Callable[[], nn.Module]:
    """What builds the transformers class `name` from a config."""
    return lambda: (kind := getattr(tf, name))(kind.config_class(**config))


def text(n: int = 32, **more: Tensor) -> Draw:
    """Token ids, of which the last 5 are padding."""
    return lambda: dict(
        input_ids=torch.randint(3, 250, (1, n)),
        attention_mask=(torch.arange(n)[None] < n - 5).long(),
        **more,
    )


def floats(more: Draw = dict, **shapes: tuple[int, ...]) -> Draw:
    return lambda: {name: torch.randn(shape) for name, shape in shapes.items()} | more()


def image(side: int = 64, more: Draw = dict) -> Draw:
    return floats(more, pixel_values=(1, 3, side, side))


BODY = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128)
TEXT = dict(
    BODY,
    vocab_size=256,
    max_position_embeddings=128,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
LLM = dict(TEXT, hidden_size=128, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
VIT = dict(BODY, image_size=64, patch_size=8)
SEQ2SEQ = dict(
    d_model=64,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=128,
    decoder_ffn_dim=128,
)
SWIN = dict(image_size=64, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=4)
WAVE = dict(
    BODY,
    conv_dim=[32] * 4,
    conv_stride=[5, 4, 2, 2],
    conv_kernel=[10, 8, 3, 2],
    num_conv_pos_embeddings=32,
    num_conv_pos_embedding_groups=4,
    mask_time_prob=0.0,
)
RESNET = dict(embedding_size=16, hidden_sizes=[16, 32, 48, 64], depths=[1] * 4)
TARGET = dict(decoder_input_ids=torch.arange(3, 15)[None])
SOUND, SERIES = floats(input_values=(1, 4000)), floats(past_values=(1, 96, 3))

# What builds each model, and what draws its inputs.
ZOO = {
    "deberta_v2": (
        hf(
            "DebertaV2Model",
            **TEXT,
            relative_attention=True,
            position_buckets=16,
            pos_att_type=["p2c", "c2p"],
            norm_rel_ebd="layer_norm",
        ),
        text(),
    ),
    "mpnet": (hf("MPNetModel", **TEXT), text()),
    "t5": (
        hf(
            "T5ForConditionalGeneration",
            vocab_size=256,
            d_model=64,
            d_kv=32,
            d_ff=128,
            num_layers=2,
            num_heads=2,
            feed_forward_proj="gated-gelu",
            use_cache=False,
        ),
        text(**TARGET),
    ),
    "bart": (
        hf(
            "BartForConditionalGeneration",
            **SEQ2SEQ,
            vocab_size=256,
            max_position_embeddings=64,
            use_cache=False,
        ),
        text(**TARGET),
    ),
    "gpt_neox": (hf("GPTNeoXForCausalLM", **TEXT, use_cache=False), text()),
    "phi3": (hf("Phi3ForCausalLM", **LLM), text()),
    "qwen3": (hf("Qwen3ForCausalLM", **LLM, head_dim=32), text(64)),
    "qwen3_head128": (hf("Qwen3ForCausalLM", **LLM, head_dim=128), text(64)),
    "mixtral": (
        hf("MixtralForCausalLM", **LLM, num_local_experts=4, experts_implementation="batched_mm"),
        text(16),
    ),
    "mamba": (
        hf(
            "MambaForCausalLM",
            vocab_size=256,
            hidden_size=64,
            num_hidden_layers=2,
            state_size=8,
            use_cache=False,
        ),
        text(12),
    ),
    "longformer": (hf("LongformerModel", **TEXT, attention_window=8), text()),
    "swin": (hf("SwinModel", **SWIN), image()),
    "convnext": (
        hf("ConvNextModel", num_stages=3, hidden_sizes=[32, 64, 96], depths=[1, 1, 1]),
        image(),
    ),
    "convnextv2": (
        hf("ConvNextV2Model", num_stages=3, hidden_sizes=[32, 64, 96], depths=[1, 1, 1]),
        image(),
    ),
    "mobilenet_v2": (
        hf("MobileNetV2Model", depth_multiplier=0.35, finegrained_output=False),
        image(96),
    ),
    "mobilevit": (
        hf(
            "MobileViTModel",
            hidden_sizes=[32, 48, 64],
            neck_hidden_sizes=[16, 16, 24, 32, 48, 64, 128],
            expand_ratio=2.0,
        ),
        image(),
    ),
    "segformer": (
        hf(
            "SegformerForSemanticSegmentation",
            depths=[1] * 4,
            hidden_sizes=[16, 32, 64, 96],
            num_attention_heads=[1, 2, 2, 3],
            decoder_hidden_size=64,
            num_labels=12,
        ),
        image(),
    ),
    "levit": (
        hf(
            "LevitModel",
            image_size=96,
            hidden_sizes=[64, 96, 128],
            num_attention_heads=[2, 3, 4],
            depths=[1, 1, 1],
        ),
        image(96),
    ),
    "poolformer": (hf("PoolFormerModel", depths=[1] * 4, hidden_sizes=[32, 48, 64, 96]), image()),
    "depth_anything": (
        hf(
            "DepthAnythingForDepthEstimation",
            backbone_config=dict(
                VIT,
                model_type="dinov2",
                num_hidden_layers=4,
                out_indices=[1, 2, 3, 4],
                reshape_hidden_states=False,
            ),
            patch_size=8,
            reassemble_hidden_size=64,
            neck_hidden_sizes=[16, 32, 48, 64],
            fusion_hidden_size=32,
            depth_estimation_type="metric",
        ),
        image(),
    ),
    "rt_detr": (
        hf(
            "RTDetrForObjectDetection",
            **SEQ2SEQ | dict(encoder_layers=1),
            backbone_config=dict(RESNET, model_type="rt_detr_resnet", out_indices=[2, 3, 4]),
            encoder_hidden_dim=64,
            encoder_in_channels=[32, 48, 64],
            decoder_in_channels=[64] * 3,
            num_queries=10,
            num_labels=8,
            num_denoising=0,
        ),
        image(96),
    ),
    "sam": (
        hf(
            "SamModel",
            vision_config=dict(
                VIT,
                output_channels=32,
                window_size=3,
                global_attn_indexes=[1],
                num_pos_feats=16,
                mlp_dim=128,
            ),
            prompt_encoder_config=dict(hidden_size=32, image_size=64, patch_size=8),
            mask_decoder_config=dict(
                hidden_size=32, mlp_dim=64, num_attention_heads=2, iou_head_hidden_dim=32
            ),
        ),
        image(
            64,
            lambda: dict(
                input_points=64 * torch.rand(1, 1, 2, 2), input_labels=torch.tensor([[[1, 0]]])
            ),
        ),
    ),
    "clip": (
        hf("CLIPModel", text_config=TEXT, vision_config=VIT, projection_dim=64),
        image(64, text(16)),
    ),
    "wav2vec2": (hf("Wav2Vec2ForCTC", **WAVE), SOUND),
    "wavlm": (hf("WavLMModel", **WAVE, num_buckets=32, max_bucket_distance=64), SOUND),
    "encodec_decoder": (
        lambda: (
            hf("EncodecModel", hidden_size=32, num_filters=8, upsampling_ratios=[5, 4, 2])().decoder
        ),
        floats(hidden_states=(1, 32, 20)),
    ),
    "hifigan": (
        hf(
            "SpeechT5HifiGan",
            upsample_initial_channel=64,
            upsample_rates=[4, 4],
            upsample_kernel_sizes=[8, 8],
        ),
        floats(spectrogram=(1, 24, 80)),
    ),
    "vits": (
        hf(
            "VitsModel",
            **BODY,
            vocab_size=256,
            ffn_dim=128,
            flow_size=32,
            spectrogram_bins=65,
            upsample_initial_channel=32,
            upsample_rates=[4, 2],
            upsample_kernel_sizes=[8, 4],
            prior_encoder_num_flows=2,
            prior_encoder_num_wavenet_layers=2,
            duration_predictor_filter_channels=64,
            use_stochastic_duration_prediction=False,
            noise_scale=0.0,
        ),
        text(16),
    ),
    "patchtst": (
        hf(
            "PatchTSTForPrediction",
            num_input_channels=3,
            context_length=96,
            patch_length=12,
            patch_stride=6,
            d_model=64,
            num_hidden_layers=2,
            ffn_dim=128,
        ),
        SERIES,
    ),
    "yolo": (Yolo, image(96)),
    "unet": (UNet, floats(sample=(1, 4, 16, 16), step=(1, 1))),
    "crnn": (Crnn, floats(line=(1, 1, 32, 64))),
}
# These need PyTorch's newer exporter.
DYNAMO = {"mixtral", "bart", "mamba", "convnextv2", "patchtst"}
A8W8 = ["mpnet", "qwen3", "swin", "convnext", "mobilevit", "segformer", "wav2vec2", "yolo", "unet"]
A16W8 = [
    *A8W8,
    "deberta_v2",
    "t5",
    "levit",
    "poolformer",
    "mobilenet_v2",
    "depth_anything",
    "hifigan",
    "crnn",
]
# The axes of each input that are left open.
SYMBOLIC = {
    "deberta_v2": [0, 1],
    "qwen3": [0, 1],
    "segformer": [0, 2, 3],
    "wav2vec2": [0, 1],
    "crnn": [0, 3],
}
NAMES = [
    *ZOO,
    *(f"{name}_a8w8" for name in A8W8),
    *(f"{name}_a16w8" for name in A16W8),
    *(f"{name}_dynamic" for name in SYMBOLIC),
]
OUTPUTS = [
    "logits",
    "pred_boxes",
    "pred_masks",
    "iou_scores",
    "text_embeds",
    "image_embeds",
    "predicted_depth",
    "reconstruction",
    "waveform",
    "prediction_outputs",
]
