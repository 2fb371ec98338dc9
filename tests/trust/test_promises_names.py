"""The public names, signatures and flags, against a stored list of them.

After a change that is meant, `python -m tests.trust.test_promises_names` writes the lists again.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import typer.main

import tilewright as tw
from tilewright import lang
from tilewright.api.control import CacheInfo
from tilewright.api.explain import Explanation
from tilewright.cli import app
from tilewright.runtime.tuning_file import Tuning

SAMPLES = Path(__file__).parent / "samples"


def signature_of(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


def fields_of(class_):
    if dataclasses.is_dataclass(class_):
        return [field.name for field in dataclasses.fields(class_)]
    return getattr(class_, "_fields", ())


def members_of(name, class_):
    own = {key for key in dir(class_) if not hasattr(tuple, key) and not key.startswith("_")}
    own |= {"__call__"} & set(dir(class_))
    for key in sorted(own.union(fields_of(class_))):
        member = getattr(class_, key, None)
        yield f"{name}.{key}{signature_of(member) if inspect.isfunction(member) else ''}"


def names_of(module, made_by_us=()):
    """Users never call the classes that are `made_by_us`."""
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
            continue
        yield name if value in made_by_us else f"{name}{signature_of(value)}"
        if inspect.isclass(value):
            yield from members_of(name, value)


def package():
    assert set(dir(tw)) == {"__version__", *tw.__all__}
    yield from names_of(tw)
    for class_ in (CacheInfo, Explanation, Tuning):
        yield from members_of(class_.__name__, class_)


def language():
    return names_of(lang, (lang.Index, lang.Kernel, lang.Tile, lang.View))


def pytorch():
    torch = pytest.importorskip("torch")
    from tilewright.torch import backend, reporting

    yield from names_of(importlib.import_module("tilewright.torch"))
    yield f"backend{signature_of(backend.backend)}"
    for class_ in (reporting.Entry, reporting.Report):
        yield from members_of(class_.__name__, class_)
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, operator = name.partition("::")
        if space == "tilewright" and not operator.startswith("_"):
            yield str(getattr(torch.ops.tilewright, operator).default._schema)


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield name
        for each in command.params:
            default = "required" if each.required else each.default
            yield f"{name} {'/'.join(each.opts + each.secondary_opts)} = {default}".rstrip()


LISTS = {
    SAMPLES / f"public-{each.__name__}.txt": each for each in (package, language, pytorch, commands)
}


@pytest.mark.parametrize("path", LISTS, ids=lambda path: path.stem)
def test_the_public_surface_is_the_stored_one(path):
    assert list(LISTS[path]()) == path.read_text().splitlines()


if __name__ == "__main__":
    for path, lines in LISTS.items():
        path.write_text("".join(f"{line}\n" for line in lines()))
