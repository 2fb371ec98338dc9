"""Sixty architectures from four libraries, with random weights and mostly few layers.

Each name gives a function that returns a model and its keyword or positional inputs.
"""

from functools import partial

import pytest
import torch

TEXT = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
DECODER = {**TEXT, **STACK, "num_key_value_heads": 2, "use_cache": False}
BOTH_STACKS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
} | {"d_model": 32, "use_cache": False}
IMAGES = {**STACK, "image_size": 32, "patch_size": 8}


def pictures(size):
    return {"x": torch.randn(2, 3, size, size)}


def words(**more):
    mask = torch.arange(11) < torch.tensor([[11], [7]])
    return {"input_ids": torch.randint(3, 100, (2, 11)), "attention_mask": mask.long(), **more}


def answered():
    return words(decoder_input_ids=torch.randint(3, 100, (2, 5)))


def pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def speech():
    return {
        "input_features": torch.randn(2, 16, 40),
        "decoder_input_ids": torch.randint(3, 100, (2, 5)),
    }


def from_timm(name, size=64, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=10, **options), pictures(size)


def from_torchvision(name, size=64, **options):
    return pytest.importorskip("torchvision").models.get_model(name, **options), pictures(size)


def from_transformers(name, inputs, **settings):
    class_ = getattr(pytest.importorskip("transformers"), name)
    return class_(class_.config_class(**settings)), inputs()


def from_diffusers(name, inputs, **settings):
    return getattr(pytest.importorskip("diffusers"), name)(**settings), inputs()


def latents(key="sample", **more):
    return {key: torch.randn(2, 4, 16, 16), "timestep": torch.tensor([3, 500]), **more}


TIMM = {
    "test_resnet": {},
    "test_efficientnet_gn": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "convnextv2_atto": {"depths": (1, 1, 1, 1)},
    "lcnet_035": {},
    "repghostnet_050": {},
    "mixer_s32_224": {"img_size": 64},
    "gmlp_ti16_224": {"img_size": 64},
    "poolformer_s12": {},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1)},
    "cait_xxs24_224": {"img_size": 64, "depth": 2},
    "xcit_nano_12_p16_224": {"depth": 2},
    "eva02_tiny_patch14_224": {"size": 56, "img_size": 56, "depth": 2},
    "swinv2_tiny_window8_256": {"img_size": 64, "depths": (2, 2), "num_heads": (3, 6)},
    "edgenext_xx_small": {"depths": (1, 2, 2, 2)},
    "starnet_s050": {},
    "davit_tiny": {"depths": (1, 1, 1, 1)},
    "pit_ti_224": {"img_size": 64, "depth": (1, 1, 1)},
}
TORCHVISION = {
    "alexnet": {},
    "vgg11_bn": {"size": 32},
    "squeezenet1_1": {},
    "shufflenet_v2_x0_5": {},
    "regnet_y_400mf": {},
    "mobilenet_v3_small": {},
    "resnet18": {},
    "mnasnet0_5": {},
}
TRANSFORMERS = {
    "RobertaModel": (words, TEXT | STACK),
    "AlbertModel": (words, TEXT | STACK),
    "ElectraModel": (words, TEXT | STACK),
    "DistilBertModel": (words, TEXT | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}),
    "DebertaV2Model": (words, TEXT | STACK),
    "MPNetModel": (words, TEXT | STACK),
    "ModernBertModel": (words, TEXT | STACK),
    "ConvBertModel": (words, TEXT | STACK | {"embedding_size": 32}),
    "GPT2LMHeadModel": (words, TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "GPTNeoXModel": (words, DECODER),
    "OPTModel": (words, DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "BloomModel": (words, TEXT | {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "FalconModel": (words, TEXT | STACK),
    "MistralForCausalLM": (words, DECODER | {"sliding_window": 4}),
    "Qwen3Model": (words, DECODER | {"head_dim": 8}),
    "Gemma2Model": (words, DECODER | {"head_dim": 8}),
    "PhiModel": (words, DECODER),
    "T5Model": (answered, TEXT | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1}),
    "BartModel": (answered, TEXT | BOTH_STACKS),
    "WhisperModel": (speech, TEXT | BOTH_STACKS | {"num_mel_bins": 16, "max_source_positions": 20}),
    "CLIPVisionModel": (pixels, IMAGES),
    "Dinov2Model": (pixels, IMAGES | {"image_size": 48}),
    "BeitModel": (pixels, IMAGES | {"use_relative_position_bias": True, "drop_path_rate": 0.0}),
    "SiglipVisionModel": (pixels, IMAGES),
    "SegformerForSemanticSegmentation": (pixels, {"depths": [1] * 4, "drop_path_rate": 0.0}),
    "HubertModel": (
        lambda: {"input_values": torch.randn(2, 4000)},
        STACK | {"conv_dim": [32] * 7, "mask_time_prob": 0.0},
    ),
}
_BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1}
_CODER = _BLOCKS | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 16}
DIFFUSERS = {
    "UNet2DModel": (
        latents,
        _BLOCKS
        | {"in_channels": 4, "down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    ),
    "AsymmetricAutoencoderKL": (lambda: {"sample": torch.randn(2, 3, 16, 16)}, {}),
    "VQModel": (lambda: {"sample": torch.randn(2, 3, 16, 16)}, _CODER),
    "DiTTransformer2DModel": (
        partial(latents, "hidden_states", class_labels=torch.tensor([1, 2])),
        _HEADS,
    ),
    "PixArtTransformer2DModel": (
        lambda: latents("hidden_states", encoder_hidden_states=torch.randn(2, 7, 32)),
        _HEADS | {"cross_attention_dim": 32, "use_additional_conditions": False},
    ),
    "SD3Transformer2DModel": (
        lambda: latents(
            "hidden_states",
            encoder_hidden_states=torch.randn(2, 7, 24),
            pooled_projections=torch.randn(2, 24),
        ),
        _HEADS
        | {"in_channels": 4, "joint_attention_dim": 24, "pooled_projection_dim": 24}
        | {"caption_projection_dim": 32},
    ),
}

ARCHITECTURES = (
    {name: partial(from_timm, name, **x) for name, x in TIMM.items()}
    | {name: partial(from_torchvision, name, **x) for name, x in TORCHVISION.items()}
    | {name: partial(from_transformers, name, x, **y) for name, (x, y) in TRANSFORMERS.items()}
    | {name: partial(from_diffusers, name, x, **y) for name, (x, y) in DIFFUSERS.items()}
)
