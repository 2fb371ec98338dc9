"""A small network's loss curve. As a program, this is one of two ranks that train it together."""

import gc
import json
import sys
from functools import partial

import torch
from torch import distributed, nn

from tests.torch.support import compiled
from tilewright.torch import optimize, report

STEPS, BATCH = 200, 16
ROUTES = {"optimize": optimize, "compile": partial(compiled, dynamic=False)}


class Stage(nn.Module):
    """Beside FSDP's hooks, `torch.compile` captures only code that is not PyTorch's own."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


def network():
    torch.manual_seed(0)
    features = Stage(nn.Conv2d(2, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 8, 2, 2), nn.GELU())
    return nn.Sequential(features, Stage(nn.Flatten(), nn.Linear(72, 4)))


def losses(model, rank=0, ranks=1):
    """It learns which quarter of a noisy image is brighter. Each rank has part of a batch."""
    optimiser, data = torch.optim.SGD(model.parameters(), 0.05), torch.Generator().manual_seed(1)
    device, curve = next(model.parameters()).device, []
    for step in range(STEPS):
        labels = torch.randint(4, (BATCH,), generator=data)
        bright = nn.functional.one_hot(labels, 4).view(-1, 1, 2, 2).float()
        x = torch.randn(BATCH, 2, 6, 6, generator=data) + torch.kron(bright, torch.ones(3, 3))

        def learn(x=x, labels=labels):
            mine = [each.chunk(ranks)[rank].to(device) for each in (x, labels)]
            loss = nn.functional.cross_entropy(model(mine[0]), mine[1])
            loss.backward()
            curve.append(loss.item())

        optimiser.zero_grad()
        share = report(learn).share if step == STEPS - 1 else learn()
        optimiser.step()
    return curve, share


def shared_losses(setup, rank):
    from torch.distributed.fsdp import fully_shard

    route, _, wrapper = setup.partition("-")
    model = optimize(network()) if route == "optimize" else network()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    return losses(ROUTES[route](model) if route == "compile" else model, rank, 2)


def main(rank, store, *setups):
    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    print(json.dumps({setup: shared_losses(setup, int(rank)) for setup in setups}))
    # A DDP model that outlives the group joins gloo's threads under the GIL, which they may need.
    gc.collect()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
