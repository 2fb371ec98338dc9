"""A model as a header, code and a weights file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError
from tilewright.export import files
from tilewright.export.graphs import Graph
from tilewright.export.interface import Interface, name_for
from tilewright.export.plans import Planned
from tilewright.export.sequences import GraphSequence
from tilewright.export.sizes import Sizes
from tilewright.export.weights import WeightsFile
from tilewright.ir.kernel import Kernel
from tilewright.runtime.graph_runners import Given, Wanted
from tilewright.runtime.machines import machine_for
from tilewright.runtime.stages import ProgramStage, Stage
from tilewright.targets.compiled import Code
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda.target import CudaTarget


class _Kernels:
    """Those of the stages that are launched, each once."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self._codes: dict[Stage, Code] = {}

    def code_of(self, stage: Stage) -> Code:
        assert isinstance(stage, ProgramStage)
        if stage not in self._codes:
            first = len(self.kernels)
            self.kernels += stage.program.kernels
            self._codes[stage] = Code(stage.host, range(first, len(self.kernels)))
        return self._codes[stage]


def _described(arrays: Mapping[str, Given | Wanted], sizes: Sizes) -> Iterator[str]:
    for name, x in arrays.items():
        layout = f"{sizes.shown(x.node.shape)} strides {sizes.shown(x.strides or ())}"
        yield f"{name}: {x.name} {x.node.type}{layout}"
    yield from sizes.description()


def export(
    inputs: Sequence[Given], graphs: Sequence[Graph], path: Path, title: str, target: str | None
) -> list[Path]:
    """Of a model that takes these `inputs`, runs the `graphs` in order, and returns the last one's
    results. They are planned anew for the target, which by default is that of their device."""
    stem = files.stem_of(path)
    if not path.parent.is_dir():  # before the work, which takes a while
        raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
    with BUILD_LOCK:
        machine = machine_for(target, graphs[0].device, to_run=False)
        if not isinstance(machine.target, CpuTarget | CudaTarget):
            raise ArgumentError(f"a model exports for a cpu or cuda target, and not for {target!r}")
        is_gpu, name, kernels = isinstance(machine.target, CudaTarget), name_for(stem), _Kernels()
        plans = [Planned(graph, machine, is_gpu) for graph in graphs]
        file = WeightsFile([array for plan in plans for array in plan.weights.values()])
        if len(graphs) == 1 and not graphs[0].readings and graphs[0].varying == [*inputs]:
            entries, closing = [plans[0].entry(name, file, kernels.code_of)], []
        else:
            sequence = GraphSequence(name, inputs, plans, is_gpu)
            entries = [x.entry(own, file, kernels.code_of) for own, x in sequence.plans.items()]
            closing = [*sequence.definitions()]
        arrays: dict[str, Given | Wanted] = {f"input{n}": x for n, x in enumerate(inputs)}
        arrays |= {key: x for key, (_, x) in plans[-1].arrays.items() if isinstance(x, Wanted)}
        sizes, definitions = plans[-1].sizes, [*file.definitions(name, is_gpu)]
        definitions += (sizes.counter(f"{name}_{key}_bytes", x) for key, x in arrays.items())
        description = [title, *_described(arrays, sizes)]
        interface = Interface(stem, description, kernels.kernels, entries, definitions, closing)
        return files.export(interface, machine.target, path.parent, file)
