"""Published models, and exports by both of PyTorch's exporters, against ONNX Runtime."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.onnx.support import assert_close, builds, checked, normal, reference

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXTS = [
    ["A compiler turns a network into kernels."],
    ["The weather was cold, so they stayed at home and read by the fire all day.", "Yes."],
    ["One", "Two more words", "And a third sentence, which is the longest of them."],
]
TIMM = """
    resnet18 resnext26ts seresnet18 res2net50_26w_4s regnety_002 mobilenetv2_050
    mobilenetv3_small_050
    mobilenetv4_conv_small efficientnet_b0 tf_efficientnet_lite0 mixnet_s ghostnet_050 densenet121
    repvgg_a0 dla34 nf_regnet_b0 convnext_atto convnextv2_atto inception_next_atto poolformer_s12
    vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224 xcit_nano_12_p16_224
    swin_tiny_patch4_window7_224 pvt_v2_b0 levit_128s mobilevit_xxs edgenext_xx_small resmlp_12_224
"""


def downloaded(repository, name):
    return Path(pytest.importorskip("huggingface_hub").hf_hub_download(repository, name))


def sentences():
    tokenizer = pytest.importorskip("tokenizers").Tokenizer
    encoder = tokenizer.from_file(str(downloaded(MINILM, "tokenizer.json")))
    encoder.enable_padding()
    for batch in map(encoder.encode_batch, TEXTS):
        yield [
            np.array([getattr(x, k) for x in batch]) for k in ("ids", "attention_mask", "type_ids")
        ]


def test_minilm():
    checked(downloaded(MINILM, "onnx/model.onnx"), *sentences())


def test_quantised_minilm():
    """An activation that rounds the other way changes all after it, so right results can differ.

    Ours must be nearer to ONNX Runtime's than that is to the model in floats, and no further from
    that model.
    """
    path = downloaded(MINILM, "onnx/model_quantized.onnx")
    runs = tw.load(path), reference(path), reference(downloaded(MINILM, "onnx/model.onnx"))
    for given in sentences():
        ours, (theirs,), (exact,) = (run(*given) for run in runs)
        assert np.linalg.norm(ours - theirs) < 0.7 * np.linalg.norm(theirs - exact)
        assert np.linalg.norm(ours - exact) < 1.1 * np.linalg.norm(theirs - exact)


def test_minilm_as_onnx_runtime_fuses_it(tmp_path):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    fused = optimizer.optimize_model(
        str(downloaded(MINILM, "onnx/model.onnx")), "bert", 12, 384, opt_level=0
    )
    assert fused.get_fused_operator_statistics()["Attention"] == 6
    fused.save_model_to_file(path := str(tmp_path / "fused.onnx"))
    checked(path, *sentences())


def test_a_piper_voice(tmp_path):
    from examples import speak

    path = downloaded(*VOICE)
    settings = json.loads(downloaded(VOICE[0], f"{VOICE[1]}.json").read_text(encoding="utf-8"))
    model, theirs = tw.load(path), reference(path)
    for phonemes in (speak.GREETING, "jɛs", "wʌn mɔːɹ sɛntəns"):  # noqa: RUF001
        ids = speak.ids_of(phonemes, settings)
        given = ids, np.array([ids.size]), np.float32([0, 1, 0])  # with no noise
        assert_close(model(*given), theirs(*given), 2e-3)
    speak.write_speech(model, settings, speak.GREETING, tmp_path / "out.wav")
    with wave.open(str(tmp_path / "out.wav")) as sound:
        assert 1 < sound.getnframes() / sound.getframerate() < 6
        assert np.frombuffer(sound.readframes(-1), "<i2").std() > 500


def check_exports(network, shapes, folder, tolerance=1e-4):
    """The axes in which the shapes differ are dynamic. The first shape is the example."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")

    class Tensors(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x):
            y = self.network(x)
            if hasattr(y, "logits"):
                return y.logits, y.pred_boxes
            return y[0] if isinstance(y, dict) else y

    path = folder / "model.onnx"
    axes = {n: f"axis{n}" for n, sizes in enumerate(zip(*shapes, strict=True)) if len({*sizes}) > 1}
    for options in (
        {"dynamo": False, "dynamic_axes": {"x": axes}, "opset_version": 17},
        {"dynamo": True, "dynamic_shapes": (axes,), "verbose": False},
    ):
        with torch.no_grad():
            given = Tensors().eval(), (torch.zeros(shapes[0]),), path
            torch.onnx.export(*given, input_names=["x"], **options)
        model = checked(path, *([normal(*shape)] for shape in shapes[:2]), tolerance=tolerance)
        before, x = builds(), normal(*shapes[2])
        assert_close(model(x), reference(path)(x), tolerance)
        assert builds() == before


def batches(*shape):
    return [(batch, *shape) for batch in (2, 1, 3)]


@pytest.mark.parametrize("name", TIMM.split())
def test_a_timm_architecture(name, tmp_path):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=10)
    shape = network.default_cfg["input_size"]
    with torch.no_grad():
        for x in network.parameters():  # or blocks that start as zeros would count for nothing
            x += (x.ndim < 2) * 0.1 * torch.randn(x.shape)
        for layer in network.modules():
            layer.momentum = 1
        network(torch.from_numpy(normal(4, *shape)))  # for the batch norms' statistics
    check_exports(network, batches(*shape), tmp_path, 1e-3)


def test_resnet_50(tmp_path):
    network = pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True)
    check_exports(network, batches(3, 224, 224), tmp_path)


def test_whispers_encoder(tmp_path):
    whole = pytest.importorskip("transformers").WhisperModel.from_pretrained("openai/whisper-tiny")
    check_exports(whole.encoder, batches(80, 3000), tmp_path)


def test_detr(tmp_path):
    class_ = pytest.importorskip("transformers").DetrForObjectDetection
    shapes = [(2, 3, 320, 352), (1, 3, 300, 417), (3, 3, 257, 230)]
    check_exports(class_.from_pretrained("facebook/detr-resnet-50"), shapes, tmp_path, 3e-4)
