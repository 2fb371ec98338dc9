"""The networks that `time_models.py` runs, from the libraries that their users take them from."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn


def from_timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def bert() -> nn.Module:
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig())


def whisper_encoder() -> nn.Module:
    from transformers import WhisperConfig, WhisperModel

    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_ffn_dim": 2048}
    heads = {"encoder_attention_heads": 8, "decoder_attention_heads": 8}
    return WhisperModel(WhisperConfig(**sizes, **heads)).encoder


def vae_decoder() -> nn.Module:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    ).decoder


def unet() -> nn.Module:
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(cross_attention_dim=768)


def noise(*shape: int) -> list[Tensor]:
    return [torch.randn(shape)]


def tokens(*shape: int) -> list[Tensor]:
    return [torch.randint(30_000, shape)]


def latents_and_text(*shape: int) -> list[Tensor]:
    return [torch.randn(shape), torch.full(shape[:1], 500), torch.randn(shape[0], 77, 768)]


class Network(NamedTuple):
    """`inputs` takes the shape for a GPU, or the one for a CPU if it is timed there."""

    make: Callable[[], nn.Module]
    inputs: Callable[..., list[Tensor]] = noise
    gpu: tuple[int, ...] = (64, 3, 224, 224)
    cpu: tuple[int, ...] = (1, 3, 224, 224)
    trains: bool = False


NETWORKS = {
    "resnet50": Network(partial(from_timm, "resnet50"), trains=True),
    "mobilenetv2": Network(partial(from_timm, "mobilenetv2_100"), trains=True),
    "convnext-t": Network(partial(from_timm, "convnext_tiny"), trains=True),
    "vit-b": Network(partial(from_timm, "vit_base_patch16_224"), trains=True),
    "swin-t": Network(partial(from_timm, "swin_tiny_patch4_window7_224")),
    "bert-base": Network(bert, tokens, (32, 128), (1, 128)),
    "whisper-base": Network(whisper_encoder, noise, (16, 80, 3000), (1, 80, 3000)),
    "sd-vae": Network(vae_decoder, noise, (2, 4, 64, 64), (1, 4, 16, 16)),
    "sd-unet": Network(unet, latents_and_text, (2, 4, 64, 64), ()),
}
