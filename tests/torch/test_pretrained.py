"""Published models through both routes. docs/pytorch.md says what to install for these."""

import wave
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.torch.support import assert_near, compiled
from tilewright.torch import optimize, report

pytestmark = pytest.mark.slow

RECORDING = Path("/usr/share/pocketsphinx/test/data/librivox")
RECORDING /= "sense_and_sensibility_01_austen_64kb-0880.wav"
ROUTES = {
    "optimize": optimize,
    "frozen": lambda model: optimize(model, freeze=True),
    "compile": compiled,
}


def what_is_left(found):
    """Operations that take over a twentieth of the FLOPs."""
    least = sum(entry.flops for entry in found.entries) / 20
    left = Counter()
    for entry in found.entries:
        left[entry.operation] += entry.flops * (entry.status == "left")
    return {operation for operation, flops in left.items() if flops > least}


def speech():
    if not RECORDING.exists():
        pytest.skip("needs Debian's pocketsphinx-testdata")
    with wave.open(str(RECORDING)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)


def classifier(name):
    transformers = pytest.importorskip("transformers")
    cat = torch.from_numpy(pytest.importorskip("skimage.data").chelsea()).permute(2, 0, 1)[None]
    x = torch.nn.functional.interpolate(cat / 127.5 - 1, (224, 224), mode="bilinear").contiguous()
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, {"pixel_values": x}, lambda y: model.config.id2label[y.argmax().item()], "cat"


def whisper(name):
    transformers = pytest.importorskip("transformers")
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    inputs = dict(processor(speech(), sampling_rate=16000, return_tensors="pt"))
    inputs["decoder_input_ids"] = model.generate(**inputs, return_dict_in_generate=True).sequences
    return (
        model,
        inputs | {"use_cache": False},
        lambda y: processor.decode(y.argmax(-1)[0]),
        "young",
    )


def wav2vec2(name):
    transformers = pytest.importorskip("transformers")
    processor = transformers.AutoProcessor.from_pretrained(name)
    inputs = dict(processor(speech(), sampling_rate=16000, return_tensors="pt"))
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name)
    return model, inputs, lambda y: processor.decode(y.argmax(-1)[0]), "young"


def unet(name):
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=48,
    )
    inputs = {"sample": torch.randn(2, 4, 32, 32), "timestep": torch.tensor([10, 500])}
    return model, inputs | {"encoder_hidden_states": torch.randn(2, 7, 48)}, None, None


def vae(name):
    model = pytest.importorskip("diffusers").AutoencoderKL(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    return model, {"sample": torch.randn(1, 3, 64, 64)}, None, None


MODELS = {
    "microsoft/resnet-50": classifier,
    "google/vit-base-patch16-224": classifier,
    "openai/whisper-tiny": whisper,
    "facebook/wav2vec2-base-960h": wav2vec2,
    "unet": unet,
    "vae": vae,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_outputs_are_the_originals(name, route, fresh_dynamo):
    model, inputs, describe, word = MODELS[name](name)
    fast = ROUTES[route](model.eval())
    actual, expected = (tree_leaves(each(**inputs))[0] for each in (fast, model))
    assert_near(actual, expected, 2e-4)
    assert actual.stride() == expected.stride()
    assert describe is None or word in describe(actual).lower()
    found = report(fast, **inputs)
    error = (actual - expected).norm() / expected.norm()
    print(f"{name}, {route}: error {error:.1e}; {str(found).splitlines()[-1]}")
    assert not what_is_left(found)


@torch.no_grad()
def test_an_optimized_model_generates():
    model, inputs, _, _ = whisper("openai/whisper-tiny")
    features = inputs["input_features"]
    assert optimize(model).generate(features).equal(model.generate(features))


@pytest.mark.parametrize("order", [1, -1], ids=["original-first", "optimized-first"])
@torch.no_grad()
def test_each_hidden_state_is_returned_once(order):
    transformers = pytest.importorskip("transformers")
    sizes = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, use_cache=False)
    model, tokens = transformers.GPT2LMHeadModel(sizes).eval(), torch.randint(99, (2, 9))
    both = [model, optimize(model)][::order]
    first, second = (each(tokens, output_hidden_states=True).hidden_states for each in both)
    assert len(first) == len(second) == 3
    assert_near(first, second)


@pytest.mark.parametrize("route", ["optimize", "compile"])
def test_lora_adapters_train(route, fresh_dynamo):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    adapter = peft.LoraConfig(
        target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(sizes), adapter).eval()
    tokens, fast = torch.randint(99, (2, 9)), ROUTES[route](model)

    def gradients(run):
        loss = run(input_ids=tokens, labels=tokens).loss
        return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    assert_near(gradients(fast), gradients(model), 1e-4)
    assert not what_is_left(report(gradients, fast))
