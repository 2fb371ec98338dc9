"""Text to speech with a Piper voice, from its ONNX file and with no framework.

    pip install 'tilewright[onnx]' huggingface_hub
    python examples/speak.py hello.wav
    python examples/speak.py hello.wav --text "Any other words"      # needs espeak-ng

The voice reads phonemes. How long each one lasts is a result of the model, so the length of the
sound depends on data: the model runs as several graphs, and each serves a range of lengths.
"""

import argparse
import json
import shutil
import subprocess
import time
import wave
from pathlib import Path

import numpy as np

import tilewright as tw

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
GREETING = "həlˈoʊ, ðɪs vˈɔɪs ɹˈʌnz wɪðˌaʊt ɐ fɹˈeɪmwɜːk."  # noqa: RUF001


def phonemes_of(text, settings):
    if not shutil.which("espeak-ng"):
        raise SystemExit("--text needs espeak-ng; without it, give --phonemes")
    command = ["espeak-ng", "-q", "--ipa", "-v", settings["espeak"]["voice"], "--stdin"]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True)
    return ", ".join(done.stdout.strip().splitlines()) + "."


def ids_of(phonemes, settings):
    """Between a start mark and an end mark, with a blank after each phoneme."""
    table = settings["phoneme_id_map"]
    symbols = "".join(f"{x}_" for x in f"^{phonemes}" if x in table) + "$"
    return np.array([[number for x in symbols for number in table[x]]], np.int64)


def write_speech(model, settings, phonemes, path):
    """Returns the sound's length in seconds."""
    ids, rate = ids_of(phonemes, settings), settings["audio"]["sample_rate"]
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    sound = model(ids, np.array([ids.size], np.int64), np.float32(scales)).ravel()
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((sound.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return sound.size / rate


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the WAV file to write")
    parser.add_argument("--text", help="words, which espeak-ng turns into phonemes")
    parser.add_argument("--phonemes", default=GREETING, help="in the IPA")
    parser.add_argument("--voice", type=Path, help="a .onnx file, with its .onnx.json beside it")
    given = parser.parse_args()
    if not (voice := given.voice):
        from huggingface_hub import hf_hub_download

        voice, _ = (hf_hub_download(REPOSITORY, name) for name in (VOICE, f"{VOICE}.json"))
    settings = json.loads(Path(f"{voice}.json").read_text(encoding="utf-8"))
    phonemes = phonemes_of(given.text, settings) if given.text else given.phonemes
    start = time.perf_counter()
    seconds = write_speech(tw.load(voice), settings, phonemes, given.output)
    print(f"{given.output}: {seconds:.1f} s of speech in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
