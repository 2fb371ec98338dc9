"""The networks that `time_models.py` runs, from the libraries that their users take them from."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn


def from_timm(name: str) -> nn.Module:
    import timm

    model = timm.create_model(name)
    model.get_classifier().reset_parameters()  # some start at zero, which leaves nothing to check
    return model


def bert() -> nn.Module:
    """With no dropout, so that a training step can be checked."""
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0))


def from_transformers(name: str, **options: object) -> nn.Module:
    import transformers

    model = getattr(transformers, name)
    return model(model.config_class(**options))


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


class DecodingStep(nn.Module):
    """One token of a Llama with 1.2 billion weights, after 1,024 in a static cache of 1,280.

    Its weights lie on int4's grid already, so that every mode has the same result to match.
    """

    def __init__(self, batch: int, layers: int = 16) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128_256}
        counts = {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8}
        self.model = LlamaForCausalLM(LlamaConfig(**sizes, **counts, tie_word_embeddings=True))
        for weight in (x.data for x in self.model.parameters() if x.ndim == 2):
            weight.random_(-7, 8)
            weight[:, 0::128], weight[:, 1::128] = -8, 7
            weight /= 256
        for name in (f"{kind}{layer}" for kind in ("keys", "values") for layer in range(layers)):
            self.register_buffer(name, torch.randn(batch, 8, 1280, 64))
        self.register_buffer("position", torch.tensor([1024]))

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object
    ) -> list[Tensor]:
        """The model calls this as it would a cache's."""
        new = {f"keys{layer}": keys, f"values{layer}": values}
        return [getattr(self, name).index_copy_(2, self.position, x) for name, x in new.items()]

    def forward(self, token: Tensor) -> Tensor:
        seen = torch.arange(1280, device=token.device) <= self.position
        return self.model(token, seen[None, None, None], self.position[None], self).logits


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
    "bert-base": Network(bert, tokens, (32, 128), (1, 128), trains=True),
    "whisper-base": Network(whisper_encoder, noise, (16, 80, 3000), (1, 80, 3000)),
    "sd-vae": Network(vae_decoder, noise, (2, 4, 64, 64), (1, 4, 16, 16), trains=True),
    "sd-unet": Network(unet, latents_and_text, (2, 4, 64, 64), ()),
}
USUAL = list(NETWORKS)
NETWORKS |= {
    "resnext50": Network(partial(from_timm, "resnext50_32x4d")),
    "mobilenetv3": Network(partial(from_timm, "mobilenetv3_large_100")),
    "inception-v3": Network(partial(from_timm, "inception_v3"), noise, (64, 3, 299, 299)),
    "convnextv2-n": Network(partial(from_timm, "convnextv2_nano")),
    "pvt-v2-b1": Network(partial(from_timm, "pvt_v2_b1")),
    "deit-s": Network(partial(from_timm, "deit_small_patch16_224")),
    "distilbert": Network(
        partial(from_transformers, "DistilBertModel"), tokens, (16, 384), (1, 128)
    ),
    "clip-text": Network(partial(from_transformers, "CLIPTextModel"), tokens, (128, 77), (1, 77)),
}
NETWORKS |= {
    f"{name}.1": NETWORKS[name]._replace(gpu=NETWORKS[name].cpu, cpu=(), trains=False)
    for name in ("resnet50", "vit-b", "bert-base")
}
NETWORKS |= {
    f"llama-1b.{batch}": Network(partial(DecodingStep, batch), tokens, (batch, 1), ())
    for batch in (1, 16)
}
