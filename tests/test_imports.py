"""Imports go one way."""

import ast
import collections
import graphlib
import importlib.util

from .helpers import ROOT

# A package may import only from those on earlier lines.
ORDER = [
    ["hf_stepquant_kernels"],
    ["hf_stepquant.plan"],
    ["hf_stepquant.model", "hf_stepquant.data"],
    ["hf_stepquant.layers"],
    ["hf_stepquant.conversations", "hf_stepquant.calibration"],
    ["hf_stepquant.cache"],
    ["hf_stepquant.hooks"],
    ["hf_stepquant.prefixes"],
    ["hf_stepquant"],
    ["hf_stepquant_engine"],
    ["hf_stepquant.inspection", "hf_stepquant_vllm", "hf_stepquant_sglang"],
    ["hf_stepquant.evaluation", "hf_stepquant.benchmark"],
    ["hf_stepquant.doctor"],
    ["hf_stepquant_cli"],
]
RANKS = {package: rank for rank, packages in enumerate(ORDER) for package in packages}
FOLDERS = [
    "hf_stepquant",
    "kernels/hf_stepquant_kernels",
    "serving/hf_stepquant_engine",
    "serving/hf_stepquant_sglang",
    "serving/hf_stepquant_vllm",
    "scripts/hf_stepquant_cli",
]
MODULES = {
    ".".join(path.relative_to((ROOT / folder).parent).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(module):
    package = module if MODULES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base for alias in node.names)


def package_of(module):
    return ".".join(module.split(".")[: 2 if module.startswith("hf_stepquant.") else 1])


def test_packages_import_only_from_those_below_them():
    for module in MODULES:
        for package in {package_of(name) for name in imports_of(module) if name in MODULES} - {package_of(module)}:
            assert RANKS[package] < RANKS[package_of(module)], f"{module} imports {package}"


def test_no_modules_of_the_library_import_each_other():
    graph = {module: set(imports_of(module)) for module in MODULES if module.split(".")[0] == "hf_stepquant"}
    assert set(graphlib.TopologicalSorter(graph).static_order()) > set(graph)


def test_only_its_plugin_imports_an_engine():
    for module in MODULES:
        libraries = {name.split(".")[0] for name in imports_of(module)}
        for engine in ("vllm", "sglang"):
            assert engine not in libraries or package_of(module) == f"hf_stepquant_{engine}", module
        assert "transformers" not in libraries or package_of(module) != "hf_stepquant_kernels", module


def test_no_folder_is_a_long_flat_list():
    counts = collections.Counter(path.parent for path in MODULES.values() if path.name != "__init__.py")
    assert max(counts.values()) <= 12, counts.most_common(1)


def test_the_simd_toolkit_knows_nothing_of_the_algorithm():
    toolkit = "hf_stepquant_kernels.cpu.simd"
    used = {name for module in MODULES if module.startswith(toolkit) for name in imports_of(module) if name in MODULES}
    assert {name for name in used if not name.startswith(toolkit)} == {"hf_stepquant_kernels.numerics"}


def test_only_the_adapters_know_the_arguments_of_transformers_recurrences():
    knowing = {name for name, path in MODULES.items() if '"initial_state"' in path.read_text("utf-8")}
    assert knowing == {"hf_stepquant.model.rules.delta"}
