"""Gives real models inputs whose shapes vary, and shows what each call waits for and holds.

    python scripts/time_traffic.py detr minilm lora smollm freed

A model is called on each input beside eager PyTorch, with an empty cache. Calls count as settled
from the fourth shape on, but for the first batch of one. It needs transformers, timm and peft,
and downloads the models. `freed` shows only the memory of two models with `keep_parameters=False`.
"""

import argparse
import ctypes
import gc
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import tilewright as tw
import tilewright.torch
from tilewright.torch.backend import backend

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTLING_SHAPES = 3

Inputs = dict[str, Any]
Traffic = tuple[Callable[..., Tensor], Callable[..., Tensor], list[Inputs], nn.Module]


def frozen(model: nn.Module, inputs: list[Inputs]) -> Traffic:
    def first_output(run: nn.Module) -> Callable[..., Tensor]:
        return torch.no_grad()(lambda **given: tree_leaves(run(**given))[0])

    fast = tilewright.torch.optimize(model.eval(), freeze=True)
    return first_output(fast), first_output(model), inputs, model


def texts(chance: random.Random, batches: tuple[int, ...], longest: int) -> Iterator[Inputs]:
    while True:
        batch, length = chance.choice(batches), chance.randint(8, longest)
        lengths = torch.tensor([length, *(chance.randint(4, length) for _ in range(batch - 1))])
        mask = (torch.arange(length) < lengths[:, None]).long()
        yield {"input_ids": torch.randint(5, 30_000, mask.shape), "attention_mask": mask}


def detr(chance: random.Random) -> Traffic:
    sizes = ((chance.randint(300, 640), chance.randint(300, 640)) for _ in range(24))
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return frozen(model, [{"pixel_values": torch.randn(1, 3, *size)} for size in sizes])


def minilm(chance: random.Random) -> Traffic:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    drawn = texts(chance, (1, 2, 3, 8, 16, 32), 128)
    return frozen(model, [next(drawn) for _ in range(60)])


def smol() -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, use_cache=False
    )


def smollm(chance: random.Random) -> Traffic:
    drawn = texts(chance, (1,), 256)
    return frozen(smol(), [{"input_ids": next(drawn)["input_ids"]} for _ in range(16)])


def lora(chance: random.Random) -> Traffic:
    import peft

    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(smol(), settings).train()
    weights = [x for x in model.parameters() if x.requires_grad]

    def gradient(run: nn.Module) -> Callable[..., Tensor]:
        def step(**given: Tensor) -> Tensor:
            loss = run(**given, labels=given["input_ids"]).loss
            return torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights)])

        return step

    drawn, fast = texts(chance, (2,), 96), torch.compile(model, backend=backend)
    return gradient(fast), gradient(model), [next(drawn) for _ in range(12)], model


def resident_megabytes(kind: str = "VmRSS") -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/status").read_text().split(f"{kind}:")[1].split()[0]) * 1024 / 1e6


@torch.no_grad()
def print_freed() -> None:
    """The first model's growth includes all that a process loads once."""
    models, kinds = [], ("RssAnon", "RssFile")
    _ = transformers.LlamaForCausalLM  # its imports are not the model's
    for name in ("first", "second"):
        before = [*map(resident_megabytes, kinds)]
        models.append(tilewright.torch.optimize(smol().eval(), freeze=True, keep_parameters=False))
        for length in (17, 64, 200, 33, 128):
            models[-1](input_ids=torch.randint(5, 30_000, (1, length)))
        own, files = (resident_megabytes(x) - old for x, old in zip(kinds, before, strict=True))
        print(f"the {name} SmolLM2: {own:.0f} MB more, and {files:.0f} MB of files' pages")


def timed(run: Callable[..., Tensor], inputs: Inputs) -> tuple[float, Tensor]:
    start = time.perf_counter()
    result = run(**inputs)
    return time.perf_counter() - start, result


def main() -> None:
    makers = {maker.__name__: maker for maker in (detr, minilm, lora, smollm)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=[*makers, "freed"])
    for name in parser.parse_args().models:
        torch.manual_seed(0)
        if name == "freed":
            print_freed()
            continue
        fast, eager, calls, model = makers[name](random.Random(0))
        eager(**calls[0])
        before, settled, kinds, stalls = resident_megabytes(), [], set(), 0
        for number, inputs in enumerate(calls):
            shape, compiled = tuple(next(iter(inputs.values())).shape), tw.cache_info().compiled
            (ours, y), (theirs, truth) = timed(fast, inputs), timed(eager, inputs)
            error, kernels = (y - truth).norm() / truth.norm(), tw.cache_info().compiled - compiled
            print(
                f"{shape}: {ours:.3f} s, eager {theirs:.3f}, error {error:.0e}, {kernels} kernels"
            )
            if number >= SETTLING_SHAPES and (shape[0] == 1) in kinds:
                settled.append(theirs / ours)
                stalls += kernels > 0
            kinds.add(shape[0] == 1)
        del y, truth
        weights = sum(x.nbytes for x in model.parameters()) / 1e6
        print(
            f"{name}: of {len(settled)} settled calls {stalls} compiled; "
            f"{statistics.geometric_mean(settled):.2f}x eager, and at least {min(settled):.2f}x; "
            f"{resident_megabytes() - before:.0f} MB more, beside {weights:.0f} MB of weights"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        main()
