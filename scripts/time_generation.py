"""Times `generate` on a CPU beside eager PyTorch, and gives what each `weights=` costs in accuracy.

    python scripts/time_generation.py float32 int8 int4

The model is SmolLM2-135M in float32, and the cache is empty. Generation is greedy, and with no
rounding must give eager's tokens. The perplexity is that of 2,048 tokens of Python's own manual.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from time_traffic import SMOL
from torch import Tensor, nn

import tilewright.torch

PROMPTS = ["The capital of France is", "Once upon a time there was a little", "To sort a list,"]
NEW_TOKENS, WINDOWS, WINDOW_TOKENS = 32, 8, 256


class Clock(list[float]):
    """A streamer that notes when the prompt and each token come."""

    def put(self, tokens: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def generated(model: Any, tokenizer: Any) -> tuple[list[list[int]], list[float]]:
    """The tokens for each prompt, and the seconds that each token took."""
    tokens, seconds = [], []
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        tokens += model.generate(**given, **lengths, streamer=(clock := Clock())).tolist()
        seconds += (after - before for before, after in itertools.pairwise(clock))
    return tokens, seconds


@torch.no_grad()
def perplexity(model: nn.Module, tokenizer: Any) -> float:
    text = topics["compound"][: 8 * WINDOWS * WINDOW_TOKENS]
    tokens = torch.tensor(tokenizer(text).input_ids[: WINDOWS * WINDOW_TOKENS])
    losses = [
        nn.functional.cross_entropy(model(x[None], use_cache=False).logits[0, :-1], x[1:])
        for x in tokens.view(WINDOWS, -1)
    ]
    return float(torch.stack(losses).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modes", nargs="+", choices=("float32", "int8", "int4", "float8"))
    parser.add_argument("--only", choices=("speed", "perplexity"))
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    truth = None
    for mode in ("eager", *options.modes):
        with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE_DIR"]:
            weights = None if mode == "float32" else mode
            run = (
                model
                if mode == "eager"
                else tilewright.torch.optimize(model, True, weights=weights)
            )
            if options.only != "perplexity":
                tokens, seconds = generated(run, tokenizer)
                truth = truth or tokens
                if mode == "float32" and tokens != truth:
                    sys.exit("the tokens are not eager's")
                rate, waits = 1 / statistics.median(seconds), (*seconds[:2], max(seconds[2:]))
                print(
                    f"{mode}: {rate:.0f} tokens a second; first, second and slowest later", end=" "
                )
                print(", ".join(f"{x:.2f} s" for x in waits), flush=True)
            if options.only != "speed":
                print(f"{mode}: perplexity {perplexity(run, tokenizer):.2f}", flush=True)


if __name__ == "__main__":
    main()
