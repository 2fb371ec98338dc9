"""Times `tw.grouped_matmul` beside `torch._grouped_mm` on a GPU, in bfloat16, from CUDA graphs."""

import statistics
import sys
from functools import partial

import torch
from model_trials import captured, seconds_each

import tilewright as tw

# Experts, K and N.
LAYERS = [(8, 4096, 14336), (32, 2880, 2880), (64, 2048, 1408), (128, 2048, 768)]
ROWS_EACH = (4, 64, 512)


def ends_of(groups: int, rows: int, is_skewed: bool) -> torch.Tensor:
    """Skewed, the expert of rank r has a share of 1 / r."""
    shares = 1 / (torch.randperm(groups) + 1.0) if is_skewed else torch.ones(groups)
    return (
        torch.multinomial(shares, rows, replacement=True).bincount(minlength=groups).cumsum(0).int()
    )


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    gains = []
    for groups, terms, columns in LAYERS:
        b = torch.randn(groups, columns, terms, dtype=torch.bfloat16).mT
        for rows, is_skewed in ((groups * n, x) for n in ROWS_EACH for x in (False, True)):
            a, ends = torch.randn(rows, terms, dtype=b.dtype), ends_of(groups, rows, is_skewed)
            calls = {"ours": partial(tw.grouped_matmul, a, b, ends)}
            calls["PyTorch"] = partial(torch._grouped_mm, a, b, ends)
            parts = zip(a.tensor_split(ends[:-1].tolist()), b, strict=True)
            truth = torch.cat([x.double() @ w.double() for x, w in parts])
            for name, call in calls.items():
                if not (call() - truth).norm() < 5e-3 * truth.norm():
                    sys.exit(f"{name} is wrong")
            replays = {name: captured(call)[0] for name, call in calls.items()}
            ours, theirs = seconds_each(replays, torch.cuda.synchronize, 0).values()
            gains.append(theirs / ours)
            shape = f"{groups} of {terms}x{columns}, {rows} rows{', skewed' * is_skewed}"
            print(f"{shape}: {ours * 1e6:.0f} us, PyTorch {theirs * 1e6:.0f}", flush=True)
    print(f"over PyTorch: {statistics.geometric_mean(gains):.2f}, at least {min(gains):.2f}")


if __name__ == "__main__":
    main()
