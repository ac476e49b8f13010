"""Imports point only down the package's layers, and form no cycle at any depth."""

import ast
import functools
import graphlib
import importlib.util
import itertools
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OPTIONAL = ["graph", "interop", "testing", "datasets"]
MODULES = "*"  # Stands for every module of a package that its rows do not name.
# The parts of each package, from the top down. A part may import from its own row and those below.
ROWS = {
    "": [["examples", "benchmarks", "tests"], ["deeplayer"], ["deeplayer_protocols"]],
    "deeplayer": [
        OPTIONAL,
        [MODULES],
        ["training"],
        ["checkpoints", "streaming"],
        ["replay"],
        ["rbm", "editing"],
        ["layers", "losses", "optimizers"],
        ["derivatives"],
        ["kernels"],
        ["compiler"],
        ["backend"],
    ],
    "deeplayer.compiler": [
        [MODULES, "guards", "padding"],
        ["cpu", "cuda"],
        ["buffers"],
        ["passes"],
        ["ir"],
    ],
    "deeplayer.training": [[MODULES, "identity"], ["data", "parallel"]],
}
SOURCES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts): path.read_text("utf-8")
    for package in (ROOT / "deeplayer", ROOT / "protocols" / "deeplayer_protocols")
    for path in sorted(package.rglob("*.py"))
}


@functools.cache
def list_imports(module, source):
    """Each name that a module imports, inside functions too, and whether it does so at run time."""
    tree, imports = ast.parse(source), []
    blocks = [
        x for x in tree.body if isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING"
    ]
    for_annotations = {node for block in blocks for node in block.body}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                prefix = importlib.util.resolve_name(relative, module.rpartition(".")[0]) + "."
            imports += [(prefix + x.name, node not in for_annotations) for x in node.names]
    return imports


def list_edges(sources):
    """For each import: the innermost package around both ends, and its parts that hold them."""
    for module, source in sources.items():
        for name, at_run_time in list_imports(module, source):
            parts = name.split(".")
            prefixes = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
            found = (
                x for prefix in prefixes for x in (prefix, f"{prefix}.__init__") if x in sources
            )
            ours, theirs = module.split("."), next(found, name).split(".")
            if ours != theirs:
                depth = next(i for i in itertools.count() if ours[i] != theirs[i])
                yield ".".join(ours[:depth]), ours[depth], theirs[depth], at_run_time, module


def find_upward_imports(sources):
    found = set()
    for package, importer, imported, _, module in list_edges(sources):
        rows = {part: index for index, row in enumerate(ROWS.get(package, [])) for part in row}
        ours, theirs = (rows.get(part, rows.get(MODULES)) for part in (importer, imported))
        if theirs is not None and theirs < ours:
            found.add((module, imported))
    return found


def find_cycles(sources):
    """Annotations may refer to one another, as `Layer.__rshift__` and `Chain` must."""
    graphs, cycles = defaultdict(graphlib.TopologicalSorter), {}
    for package, importer, imported, at_run_time, _ in list_edges(sources):
        if at_run_time:
            graphs[package].add(importer, imported)
    for package, graph in graphs.items():
        try:
            graph.prepare()
        except graphlib.CycleError as error:
            cycles[package] = set(error.args[1])
    return cycles


def list_imported_names(package):
    modules = (module for module in SOURCES if module.startswith(f"{package}."))
    return {name for module in modules for name, _ in list_imports(module, SOURCES[module])}


@pytest.mark.parametrize(
    ("module", "source", "expected"),
    [
        ("kernels.new", "import deeplayer as dl", {"__init__"}),
        ("kernels.new", "def f():\n from deeplayer import layers, backend", {"layers"}),
        ("kernels.new", "if TYPE_CHECKING:\n from ..training import fit", {"training"}),
        ("kernels.new", "from . import formulas\nimport numpy, deeplayer_protocols", set()),
        ("compiler.buffers.new", "from ..cpu.llvm import code\nfrom ..ir import graph", {"cpu"}),
        ("compiler.cuda.new", "from deeplayer.compiler.plan import Plan", {"plan"}),
    ],
)
def test_the_check_finds_each_form_of_upward_import(module, source, expected):
    sources = dict.fromkeys(SOURCES, "") | {f"deeplayer.{module}": source}
    assert {imported for _, imported in find_upward_imports(sources)} == expected


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (
            {"p.q.r.a": "from . import b", "p.q.r.b": "def f():\n from .a import g"},
            {"p.q.r": {"a", "b"}},
        ),
        ({"p.a.x": "import p.b.x", "p.b.x": "", "p.b.y": "import p.a.x"}, {"p": {"a", "b"}}),
        ({"p.__init__": "from .a import f", "p.a": "from p import g"}, {"p": {"__init__", "a"}}),
        ({"p.a": "import p.b, p.c", "p.b": "import p.c", "p.c": ""}, {}),
    ],
)
def test_the_check_finds_a_cycle_at_any_depth(sources, expected):
    assert find_cycles(sources) == expected


def test_imports_point_down():
    assert find_upward_imports(SOURCES) == set()


def test_imports_form_no_cycle():
    assert find_cycles(SOURCES) == {}


@pytest.mark.parametrize("package", [package for package in ROWS if package])
def test_every_subpackage_has_a_row(package):
    subpackages = ROOT.joinpath(*package.split(".")).glob("*/__init__.py")
    assert {path.parent.name for path in subpackages} <= {*itertools.chain(*ROWS[package])}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("kernels", ["compiler.cpu", "compiler.cuda", "compiler.buffers"]),
        ("layers", ["compiler.cpu", "compiler.cuda", "compiler.buffers"]),
        ("compiler.cpu", ["compiler.cuda"]),
        ("compiler.cuda", ["compiler.cpu"]),
    ],
)
def test_device_code_is_not_imported(package, forbidden):
    prefixes = tuple(f"deeplayer.{name}" for name in forbidden)
    assert not {x for x in list_imported_names(f"deeplayer.{package}") if x.startswith(prefixes)}


def test_datasets_need_no_layers():
    ours = {x for x in list_imported_names("deeplayer.datasets") if x.startswith("deeplayer")}
    assert {name.split(".")[1] for name in ours} == {"datasets", "backend", "vocabulary"}


def test_importing_the_package_loads_no_optional_part():
    program = "import sys, deeplayer; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    extras = ["hypothesis", "jax", "matplotlib", "pooch", "sklearn", "torch"]
    assert set(loaded) & {*(f"deeplayer.{name}" for name in OPTIONAL), *extras} == set()
