"""Rules for the Python package's layout, checked on its syntax trees."""

import ast
import graphlib
from pathlib import Path

import pytest

import braid_attn

ROOT = Path(braid_attn.__file__).parent
SOURCES = {path.relative_to(ROOT).with_suffix("").parts: path.read_text() for path in ROOT.rglob("*.py")}
TREES = {path: ast.parse(text) for path, text in SOURCES.items()}

# The private names that are neither Braid's nor torch's.
PYTHON_NAMES = {
    "_field_defaults",
    "_fields",
    "_getframe",
    "_name_",
    "_replace",
    "_value2member_map_",
    "_value_",
}
DIFFUSERS_NAMES = {
    "_AttentionBackendRegistry",
    "_backends",
    "_cp_plan",
    "_diffusers_hook",
    "_parallel_config",
}
TRANSFORMERS_NAMES = {"_attn_implementation"}
VLLM_OMNI_NAMES = {"_sp_group"}


def named_in_import(path, node):
    """The dotted names of an import, as tuples. Those of Braid begin with its name."""
    if isinstance(node, ast.Import):
        return [tuple(alias.name.split(".")) for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    package = ("braid_attn", *path)[: -node.level] if node.level else ()
    return [(*package, *filter(None, (node.module or "").split(".")), alias.name) for alias in node.names]


def imported_files(path, trees):
    """Those that it imports anywhere, and the packages that this makes Python run."""
    names = [name for node in ast.walk(trees[path]) for name in named_in_import(path, node)]
    for name in (name[1:] for name in names if name[0] == "braid_attn"):
        packages = [(*name[:end], "__init__") for end in range(len(name) + 1)]
        files = [file for file in (*packages, name[:-1], name) if file in trees]
        if name[:1] != ("_native",):
            yield from (file for file in files[:-1] if file[:-1] != path[: len(file) - 1])
            yield files[-1]


def check_no_cycle(trees):
    files = {path: set(imported_files(path, trees)) for path in trees}
    graphlib.TopologicalSorter(files).prepare()
    folders = graphlib.TopologicalSorter()
    for path, imported in files.items():
        folders.add(path[0], *{other[0] for other in imported} - {path[0]})
    folders.prepare()


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def own_attributes(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield from (
                getattr(item, "name", None) or getattr(getattr(item, "target", None), "id", "")
                for item in node.body
            )
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ):
            yield node.attr


def private_names(path, tree):
    for node in ast.walk(tree):
        for name in named_in_import(path, node):
            yield from (".".join(name) for part in name if name[0] == "torch" and is_private(part))
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node.attr
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name) and not name.startswith("_braid"):
                yield name


def foreign_private_names(trees):
    others = {path: tree for path, tree in trees.items() if path != ("_torch_compat",)}
    known = (
        PYTHON_NAMES
        | DIFFUSERS_NAMES
        | TRANSFORMERS_NAMES
        | VLLM_OMNI_NAMES
        | {name for tree in others.values() for name in own_attributes(tree)}
    )
    return {
        (*path, name)
        for path, tree in others.items()
        for name in private_names(path, tree)
        if name not in known
    }


def with_line(path, line):
    return {**TREES, path: ast.parse(f"{SOURCES[path]}\n{line}")}


def test_no_module_or_folder_imports_itself_through_others():
    check_no_cycle(TREES)


@pytest.mark.parametrize(
    ("path", "line"),
    [
        (("_checks",), "from . import _stream"),
        (("_checks",), "import braid_attn"),
        (("_ops", "call"), "def late():\n from ..distributed._dispatch import run_op"),
        (("_ops", "call"), "from . import Problem"),
        (("_bench", "timing"), "from .._cli import main"),
    ],
)
def test_a_cycle_would_be_found(path, line):
    with pytest.raises(graphlib.CycleError):
        check_no_cycle(with_line(path, line))


def test_torchs_private_names_are_in_one_file():
    assert not foreign_private_names(TREES)


@pytest.mark.parametrize(
    "line",
    ["import torch._dynamo", "from torch import _C", "op._schema", "x._version = 1", "getattr(x, '_base')"],
)
def test_a_private_name_would_be_found(line):
    assert foreign_private_names({("_checks",): with_line(("_checks",), line)["_checks",]})
