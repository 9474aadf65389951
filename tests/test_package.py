"""The public surface, the direction of imports, and what importing costs."""

import ast
import collections
import enum
import graphlib
import importlib
import importlib.metadata
import inspect
import re
import sys

import pytest

import transformer_engine
from tests.support import ROOT, run_python

pytestmark = pytest.mark.anywhere
PACKAGE = ROOT / "transformer_engine"
PUBLIC_MODULES = [
    "common.recipe",
    "pytorch",
    "pytorch.apex_substitute",
    "pytorch.attention",
    "pytorch.attention.dot_product_attention.context_parallel",
    "pytorch.attention.inference",
    "pytorch.attention.rope",
    "pytorch.constants",
    "pytorch.cpu_offload",
    "pytorch.cross_entropy",
    "pytorch.distributed",
    "pytorch.float8_tensor",
    "pytorch.fp8",
    "pytorch.module",
    "pytorch.module.base",
    "pytorch.module.grouped_linear",
    "pytorch.module.rmsnorm",
    "pytorch.ops",
    "pytorch.ops.op",
    "pytorch.optimizers",
    "pytorch.optimizers.fused_adam",
    "pytorch.permutation",
    "pytorch.quantization",
    "pytorch.quantized_tensor",
    "pytorch.router",
    "pytorch.tensor",
    "pytorch.tensor.mxfp8_tensor",
    "pytorch.tensor.utils",
    "pytorch.transformer",
    "pytorch.utils",
]
EXTENSION = "transformer_engine_torch"
MADE_BY_US = "OffloadContext", "OffloadHandle", "OffloadReport", "ManualOffloadController"


def signature(function):
    """Without annotations, which vary with the version of Python."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe(name, value):
    if not callable(value):
        yield f"{name} = {value!r}"
        return
    if issubclass(type(value), enum.EnumMeta) and value.__name__ != "Format":
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
        return
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    if value.__name__ not in (*MADE_BY_US, "Format", "QuantizedTensor"):
        yield name + signature(value.__new__ if "__new__" in vars(value) else value.__init__)
    ours = [base for base in value.__mro__ if base.__module__.startswith("transformer_engine")]
    for member in sorted({member for base in ours for member in vars(base) if member[0] != "_"}):
        if inspect.isroutine(method := getattr(value, member)):
            yield f"{name}.{member}{signature(method)}"


def public_surface():
    described = set()
    for full_path in [*(f"transformer_engine.{path}" for path in PUBLIC_MODULES), EXTENSION]:
        module = importlib.import_module(full_path)
        path = full_path.removeprefix("transformer_engine.")
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value) or id(value) in described:
                yield f"{path}.{name}"
            else:
                described.add(id(value))
                yield from describe(f"{path}.{name}", value)


def test_public_names_and_signatures_are_as_released():
    """A line of this file may gain an optional argument. It may never lose anything."""
    assert list(public_surface()) == (ROOT / "tests/data/public_api.txt").read_text().splitlines()


def test_the_version_is_the_interfaces_with_ours_as_a_suffix():
    assert re.fullmatch(r"2\.13\.0\+offload\.\d+\.\d+\.\d+", transformer_engine.__version__)
    assert importlib.metadata.version("transformer-engine") == transformer_engine.__version__


@pytest.mark.parametrize(
    "name",
    ["graph", "cpu_offload_v1", "cpp_extensions"],
)
def test_names_that_would_switch_a_clients_feature_on_are_absent(name):
    with pytest.raises(ImportError):
        importlib.import_module(f"transformer_engine.pytorch.{name}")


def test_importing_needs_only_torch_and_starts_nothing():
    run_python(
        "-c",
        """
import sys, threading, torch
before = set(sys.modules)
import transformer_engine
added = {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
assert added <= {"transformer_engine", "torch"}, added
assert "torch._dynamo" not in sys.modules and "triton" not in sys.modules
assert threading.active_count() == 1 and not torch.cuda.is_initialized()
assert transformer_engine.pytorch.distributed and transformer_engine.common.recipe
""",
    )


def imports_in(source, parts):
    """What a module imports from the package, wherever it does so, as tuples of names."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            above = ("transformer_engine", *parts)[: -node.level] if node.level else ()
            base = (*above, *filter(None, (node.module or "").split(".")))
            yield from ((*base, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)


def imports():
    """Pairs of an importing module and an imported one, as tuples of names inside the package."""
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for imported in imports_in(path.read_text(), parts):
            if imported[0] == "transformer_engine":
                yield parts, imported[1:]


def test_hidden_imports_are_seen():
    source = "if TYPE_CHECKING:\n from ..a import b\ndef f():\n import transformer_engine.c"
    assert set(imports_in(source, ("x", "y", "z"))) == {
        ("transformer_engine", "x", "a", "b"),
        ("transformer_engine", "c"),
    }


LAYERS = """apex_substitute cross_entropy router permutation optimizers transformer attention module
cpu_offload offload float8_tensor quantized_tensor tensor compute distributed fp8 quantization
kernels ops utils options uploads host_reads call_tape constants common_types _torch"""
ENGINE = (
    "estimate frontend runtime report policy profiling tiling recompute opaque params tensors plan "
    "stores platform"
)
OFFLOAD = "pytorch", "offload"


@pytest.mark.parametrize(("prefix", "order"), [(("pytorch",), LAYERS), (OFFLOAD, ENGINE)])
def test_imports_point_one_way(prefix, order):
    order, depth = ["__init__", *order.split()], len(prefix)
    inside = [(a[depth], b[depth]) for a, b in imports() if a[:depth] == b[:depth] == prefix]
    assert len(inside) > 50
    assert [(a, b) for a, b in inside if order.index(a) > order.index(b)] == []


def module_graph(edges):
    """Maps each module to those that it imports. A package goes by its ``__init__``."""
    graph = collections.defaultdict(set)
    for importer, imported in edges:
        # The last name is a module, a package, or something that the one before it defines.
        candidates = imported, (*imported, "__init__"), imported[:-1], (*imported[:-1], "__init__")
        found = next(c for c in candidates if c and (PACKAGE / f"{'/'.join(c)}.py").is_file())
        graph[".".join(importer)].add(".".join(found))
    return graph


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_modules_import_each_other_in_no_circle():
    graph = module_graph(imports())
    assert len(graph) > 150
    assert circle_in(graph) is None


@pytest.mark.parametrize("back", ["float8_tensor", "float8_tensor.Float8Tensor", "Float8Tensor"])
def test_a_circle_is_seen_however_it_is_imported(back):
    edge = ("pytorch", "tensor", "rounding"), ("pytorch", "tensor", *back.split("."))
    assert "pytorch.tensor.rounding" in circle_in(module_graph([*imports(), edge]))


def test_no_two_classes_share_a_name():
    files = collections.defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path.relative_to(PACKAGE)))
    assert len(files) > 200
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_the_engine_has_one_bridge_and_needs_little_of_ours():
    edges = {(a[:2], b[:2]) for a, b in imports() if (a[:2] == OFFLOAD) != (b[:2] == OFFLOAD)}
    assert edges == {
        (("pytorch", "cpu_offload"), OFFLOAD),
        (OFFLOAD, ("pytorch", "_torch")),
        (OFFLOAD, ("common", "mappings")),
        (OFFLOAD, ("common", "sizes")),
        (OFFLOAD, ("common", "system")),
    }


def test_the_planner_imports_no_torch():
    for path in (PACKAGE / "pytorch/offload/plan").glob("*.py"):
        for imported in imports_in(path.read_text(), (*OFFLOAD, "plan", path.stem)):
            ours = imported[1:4] == (*OFFLOAD, "plan") or imported[1:3] == ("common", "sizes")
            assert ours or imported[0] in sys.stdlib_module_names, (path.name, imported)


def test_type_checkers_see_the_signature_of_get_cpu_offload_context(monkeypatch, tmp_path):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    call = "import transformer_engine.pytorch as te; te.get_cpu_offload_context(True, layers=2)"
    (tmp_path / "program.py").write_text(call)
    assert 'Unexpected keyword argument "layers"' in api.run([str(tmp_path / "program.py")])[0]


def test_private_torch_interfaces_and_cuda_calls_stay_in_their_files():
    sources = {
        str(path.relative_to(PACKAGE)): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))
    }
    private = re.compile(
        r"(?<![\"\w])torch(\.\w+)*\._[A-Za-z]|\._(version|base|cdata)\b(?! ?[=,)])"
    )
    folders = {
        name.rpartition("/")[0]
        for name, code in sources.items()
        if private.search(code.replace("from ._version", "").replace("from .._version", ""))
    }
    assert folders == {"pytorch/_torch"}
    in_engine = [
        name
        for name, code in sources.items()
        if "/offload/" in name and re.search(r"torch\.cuda\.\w+\(", code)
    ]
    assert in_engine == ["pytorch/offload/platform/device.py"]


if __name__ == "__main__":
    print(*public_surface(), sep="\n")
