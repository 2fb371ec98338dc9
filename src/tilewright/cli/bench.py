"""`tilewright bench`: a suite beside the installed peers and the roofline."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from tilewright.bench.comparison import Benchmark, Comparison, Mean, summarise
from tilewright.bench.devices import has_cuda_device, has_torch, is_simulated
from tilewright.bench.peers import QUANTISED
from tilewright.bench.suite import Entry, is_descriptor, load_suite
from tilewright.cli import options, output
from tilewright.errors import ArgumentError
from tilewright.problems.tasks import DIRECTIONS_OF, FLOAT_TYPES, Direction, Options, parse_layouts
from tilewright.report.roofline import Row, draw_roofline

_TYPES = ("f32", "bf16", QUANTISED)


def bench(
    context: typer.Context,
    suite: Annotated[
        str | None,
        typer.Argument(
            metavar="[SUITE|FILE|PROBLEM]",
            help="cpu, gpu, attention, a JSON-lines file of problems, attention's descriptor, or "
            "a .onnx file. By default, the target's suite.",
        ),
    ] = None,
    family: Annotated[
        str | None, typer.Option(metavar="F", help="Only these families, such as dense,matmul.")
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="Only problems with these names, such as 'resnet*'."),
    ] = None,
    direction: Annotated[
        str,
        typer.Option(
            "--dir",
            metavar="fwd,bwd_d,bwd_w,bwd",
            help="Forward, the data gradient, the weight gradient, attention's gradients.",
        ),
    ] = "fwd",
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="first|last|both",
            help=f"{options.LAYOUT_HELP} By default both, or last for a suite of attention.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            callback=options.checked_target,
            help="By default the suite's, or else cuda if there is a GPU and cpu if not.",
        ),
    ] = None,
    tuned: Annotated[
        bool,
        typer.Option(
            "--tuned", help="Add tuned times, first tuning what the tuning file does not have."
        ),
    ] = False,
    types: Annotated[
        str | None,
        typer.Option(
            "--dt", metavar="TYPE", help=f"On a CPU {', '.join(_TYPES)}; for attention, any float."
        ),
    ] = None,
    unpacked: Annotated[
        bool,
        typer.Option("--unpacked", help="On a CPU, time plain calls: neither side packs weights."),
    ] = False,
    also: Annotated[
        str | None,
        typer.Option(
            metavar="PEER", help="A second peer: torch.compile, onnxruntime, or flex for attention."
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw each problem against the roofline, as SVG."),
    ] = None,
    shapes: options.Shapes = None,
    arrays: options.Arrays = None,
    weights: options.Weights = None,
    as_json: options.Json = False,
) -> int:
    """Check and time a suite beside the installed peers and the roofline.

    A speedup is the peer's time over ours. By default CPUs run float32, and GPUs bfloat16. Only the
    columns that --tuned adds use the tuning file.
    """
    if file := options.model_among(context, [suite] if suite else []):
        from tilewright.cli import models

        request = models.Request(file, shapes, arrays, types or "f32", weights)
        return models.measure(request, "bench", target or "cpu", True, as_json)
    directions = _directions(direction)
    if types == QUANTISED and directions != ["fwd"]:
        raise ArgumentError(f"--dt {QUANTISED} runs only with --dir fwd")
    target = target or _default_target(suite)
    if is_simulated(target):
        raise ArgumentError(f"{target} is simulated, so its times mean nothing; use tilewright run")
    entries = load_suite(suite or ("gpu" if target.startswith(("cuda", "xe")) else "cpu"))
    entries = _in_directions(_selected(entries, family, name), directions)
    are_attention = [entry.case.op == "attention" for entry in entries]
    layouts = parse_layouts(
        ("last" if all(are_attention) else "both") if layout is None else layout
    )
    _check_types(types, target, are_attention)
    if plot is not None and (plot.is_dir() or not plot.parent.is_dir()):
        raise ArgumentError(f"cannot write {plot}: --plot needs a file in a folder that exists")
    benchmark = Benchmark(target, layouts, tuned, types=types, packs=not unpacked, also=also)
    if benchmark.threads and not is_descriptor(suite or ""):
        entries = [entry.cut_to_fit(benchmark.threads) for entry in entries]
    benchmark.prepare(entries)

    table = None if as_json else _start_table(benchmark, entries)
    comparisons = []
    with output.progress_bar("Measuring", len(entries)) as advance:
        for entry in entries:
            comparisons.append(benchmark.compare(entry))
            if table:
                _add_rows(table, comparisons[-1], also is not None)
            advance()

    means = summarise(comparisons, layouts)
    if as_json:
        output.print_json("bench", _document(benchmark, comparisons, means))
    else:
        _print_means(means, tuned, also is not None)
    if plot is not None:
        _write_plot(plot, benchmark, comparisons)
    outcomes = (each for c in comparisons for each in (*c.ours.values(), *c.tuned.values()))
    return output.exit_status(outcomes)


def _default_target(suite: str | None) -> str:
    on_gpu = suite == "gpu" or (suite != "cpu" and has_torch() and has_cuda_device())
    return "cuda" if on_gpu else "cpu"


def _check_types(types: str | None, target: str, are_attention: Sequence[bool]) -> None:
    if types is None:
        return
    if not all(are_attention):
        if types not in _TYPES:
            raise ArgumentError(f"bench has peers for --dt {', '.join(_TYPES)}, not {types!r}")
        if types != "bf16" and not target.startswith("cpu"):
            raise ArgumentError(f"a GPU's peers and roofline are for bf16, not {types}")
    if any(are_attention) and types not in FLOAT_TYPES:
        raise ArgumentError(f"attention needs one of --dt {', '.join(FLOAT_TYPES)}, not {types!r}")


def _selected(entries: list[Entry], families: str | None, patterns: str | None) -> list[Entry]:
    if families is not None:
        known, wanted = dict.fromkeys(entry.family for entry in entries), families.split(",")
        if unknown := [family for family in wanted if family not in known]:
            raise ArgumentError(f"unknown family {unknown[0]!r}; this suite has {', '.join(known)}")
        entries = [entry for entry in entries if entry.family in wanted]
    if patterns is not None:
        wanted = patterns.split(",")
        entries = [e for e in entries if any(fnmatchcase(e.case.name, p) for p in wanted)]
        if not entries:
            raise ArgumentError(f"no problem's name matches {patterns!r}")
    return entries


def _directions(text: str) -> list[Direction]:
    chosen = dict.fromkeys(Options().updated("dir", text).directions)
    if any(has_bias for _, has_bias in chosen):
        raise ArgumentError("bench adds no bias: use --dir fwd, bwd_d, bwd_w or bwd")
    return [direction for direction, _ in chosen]


def _in_directions(entries: Sequence[Entry], directions: Sequence[Direction]) -> list[Entry]:
    directed = [
        replace(entry, direction=direction)
        for direction in directions
        for entry in entries
        if direction in DIRECTIONS_OF[entry.case.op]
    ]
    if not directed:
        known = dict.fromkeys(each for entry in entries for each in DIRECTIONS_OF[entry.case.op])
        are = "are all matmuls, which " * all(entry.case.op == "matmul" for entry in entries)
        raise ArgumentError(f"these problems {are}run only with --dir {','.join(known)}")
    return directed


def _start_table(benchmark: Benchmark, entries: Sequence[Entry]) -> output.Table:
    threads = f", {benchmark.threads} threads" if benchmark.threads else ""
    print(f"{benchmark.target} on {benchmark.device.name}{threads}, {benchmark.types}")
    print(f"peers: {benchmark.peers.described([entry.case for entry in entries])}")
    if benchmark.second:
        print(f"second peer: {benchmark.second.description}")
    print(f"roofline: {benchmark.roofline.description}\n")
    return output.Table(
        [
            output.left_aligned("problem", (entry.case.name for entry in entries)),
            ("dir", "<5"),
            ("layout", "<6"),
            ("error", ">7"),
            ("ours us", ">9"),
            ("peer us", ">9"),
            ("speedup", ">7"),
            ("roofline", ">8"),
            *[("second us", ">9"), ("speedup", ">7")] * bool(benchmark.second),
            *[("tuned us", ">9"), ("tuned speedup", ">13")] * benchmark.tunes,
            ("schedule", ""),
        ]
    )


def _add_rows(table: output.Table, comparison: Comparison, has_second: bool) -> None:
    for layout, outcome in comparison.ours.items():
        tuned_cells, remark = [], output.remark(outcome)
        if tuned := comparison.tuned.get(layout):
            speedup = comparison.speedup(layout, tuned=True)
            tuned_cells = [output.number(tuned.seconds, ".1f", 1e6), output.number(speedup, ".2f")]
            if output.remark(tuned) != remark:
                remark = f"{remark.rstrip()}, tuned {output.remark(tuned)}"
        if comparison.entry.case.op == "attention":
            remark = remark.rstrip() + _about_attention(comparison, layout)
        table.add(
            comparison.entry.case.name,
            comparison.entry.direction,
            layout,
            output.number(outcome.relative_error, ".1e"),
            output.number(outcome.seconds, ".1f", 1e6),
            output.number(comparison.peer_time(layout), ".1f", 1e6),
            output.number(comparison.speedup(layout), ".2f"),
            output.number(comparison.share_of_roofline(layout), ".0%"),
            *[
                output.number(comparison.second_peer_time(layout), ".1f", 1e6),
                output.number(comparison.second_speedup(layout), ".2f"),
            ]
            * has_second,
            *tuned_cells,
            remark,
        )


def _about_attention(comparison: Comparison, layout: str) -> str:
    batch, heads = comparison.entry.case.x_shape[:2]
    words = [f"cut to mb{batch}h{heads}"] * comparison.entry.is_cut
    words += [f"beside {comparison.peer_in(layout)}"] * bool(comparison.peer_time(layout))
    return f" ({', '.join(words)})" if words else ""


def _print_means(means: Sequence[Mean], tuned: bool, has_second: bool) -> None:
    print()
    table = output.Table(
        [
            output.left_aligned("geometric mean", (mean.family for mean in means)),
            ("dir", "<5"),
            ("layout", "<6"),
            ("speedup", ">7"),
            ("roofline", ">8"),
            *[("over second", ">11")] * has_second,
            *[("tuned speedup", ">13"), ("gain from tuning", ">16")] * tuned,
            ("problems", ""),
        ]
    )
    for mean in means:
        counted = str(mean.problems)
        if mean.compared < mean.problems:
            counted += f" ({mean.timed} timed, {mean.compared} beside a peer)"
        table.add(
            mean.family,
            mean.direction,
            mean.layout,
            output.number(mean.speedup, ".2f"),
            output.number(mean.share_of_roofline, ".0%"),
            *[output.number(mean.second_speedup, ".2f")] * has_second,
            *[output.number(x, ".2f") for x in (mean.tuned_speedup, mean.gain_from_tuning)] * tuned,
            counted,
        )


def _write_plot(path: Path, benchmark: Benchmark, comparisons: Sequence[Comparison]) -> None:
    peer = " / ".join(dict.fromkeys(c.peer for c in comparisons if c.peer))
    second = benchmark.second.description if benchmark.second else ""
    directed = any(c.entry.direction != "fwd" for c in comparisons)
    rows = []
    for c in comparisons:
        times = {"tilewright": c.our_time("best"), peer: c.peer_time("best")}
        times[second] = c.second_peer_time("best")
        name = c.entry.case.name + f" {c.entry.direction}" * directed
        if c.share_of_roofline("best") is None:
            del times["tilewright"]
        bounded = {
            who: t for who, t in times.items() if t and t >= c.floor_seconds and c.has_roofline
        }
        rows.append(Row(name, c.floor_seconds, bounded))
    layouts = benchmark.layouts
    layout = "each in its better layout" if len(layouts) > 1 else f"channels {layouts[0]}"
    title = f"{benchmark.device.name}, {benchmark.types}, {layout}"
    try:
        path.write_text(draw_roofline(title, benchmark.roofline.description, rows), "utf-8")
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


def _document(
    benchmark: Benchmark, comparisons: Sequence[Comparison], means: Sequence[Mean]
) -> dict[str, object]:
    results = [
        {
            "name": comparison.entry.case.name,
            "family": comparison.entry.family,
            "direction": comparison.entry.direction,
            "layout": layout,
            **asdict(outcome),
            "x_shape": comparison.entry.case.x_shape,
            "peer": comparison.peer_in(layout),
            "peer_kernel_seconds": comparison.peer_kernel_seconds.get(layout, {}),
            "peer_seconds": comparison.peer_time(layout),
            "floor_seconds": comparison.floor_seconds,
            "share_of_roofline": comparison.share_of_roofline(layout),
            "speedup": comparison.speedup(layout),
            "second_peer_seconds": comparison.second_peer_time(layout),
            "tuned": asdict(comparison.tuned[layout]) if comparison.tuned else None,
        }
        for comparison in comparisons
        for layout, outcome in comparison.ours.items()
    ]
    return {
        "target": benchmark.target,
        "device": benchmark.device.name,
        "threads": benchmark.threads,
        "types": benchmark.types,
        "peers": benchmark.peers.described([each.entry.case for each in comparisons]),
        "second_peer": benchmark.second.description if benchmark.second else None,
        "roofline": benchmark.roofline.description,
        "results": results,
        "means": [asdict(mean) for mean in means],
    }
