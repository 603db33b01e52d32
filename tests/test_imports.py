"""The package's imports point one way, those inside functions included."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Public functions that sit above the rest of their package, and use packages that depend on it.
ENTRY_POINTS = ("model.quantize", "hf.load")
# `load` returns a PEFT model for a folder with adapters, and only then imports what makes one.
ALLOWED = {("hf.adapters", "lora.inject")}


def name_of(path):
    return (
        ".".join(path.relative_to(ROOT / "quantlinear").with_suffix("").parts)
        .removesuffix("__init__")
        .strip(".")
    )


MODULES = {name_of(path): path for path in (ROOT / "quantlinear").rglob("*.py")}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                package, *parts = ".".join(filter(None, (getattr(node, "module", ""), alias.name))).split(".")
                if package == "quantlinear" and parts != ["_C"]:
                    yield ".".join(parts if ".".join(parts) in MODULES else parts[:-1])


IMPORTS = {
    name: {other for other in imported_by(path) if other != name and (name, other) not in ALLOWED}
    for name, path in MODULES.items()
}


def part_of(module):
    return module if module in ENTRY_POINTS else module.partition(".")[0]


def test_modules_form_no_cycle():
    assert IMPORTS["layer"] >= {"config", "quantizers"}
    assert set(TopologicalSorter(IMPORTS).static_order()) >= set(MODULES)


def test_packages_form_no_cycle_and_the_format_is_the_lowest():
    graph = {part_of(name): set() for name in MODULES}
    for name, others in IMPORTS.items():
        graph[part_of(name)] |= set(map(part_of, others)) - {part_of(name)}
    TopologicalSorter(graph).prepare()
    assert not graph["weight"] and not any("cli" in others for others in graph.values())
