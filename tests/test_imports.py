"""Imports point one way between the packages, so they form no cycle."""

import ast

import pytest

from ggml_flashrt import layout

# A package imports only from those after it. The modules at the top of `ggml_flashrt` import from none.
ORDER = ("cli", "policy", "serving", "doctor", "gates", "results", "calibration", "checks", "bench", "models", "host")
RANKS = {"__main__": -1} | {package: rank for rank, package in enumerate(ORDER)}


def read_imports(root):
    """From each module of the package in `root` to those that it imports, inside functions too."""
    paths = {path.relative_to(root.parent).with_suffix("").parts: path for path in root.rglob("*.py")}
    modules = {".".join(parts).removesuffix(".__init__"): (parts[:-1], path) for parts, path in paths.items()}

    def imported(package, path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = package[: len(package) + 1 - node.level] if node.level else ()
                source = ".".join(filter(None, [*parent, node.module]))
                yield from (f"{source}.{a.name}" if f"{source}.{a.name}" in modules else source for a in node.names)

    return {name: set(imported(*place)) & set(modules) for name, place in modules.items()}


def upward(imports):
    def rank(module):
        return RANKS.get(f"{module}.".split(".")[1], len(ORDER))

    return sorted((module, other) for module in imports for other in imports[module] if rank(other) < rank(module))


def test_every_package_has_a_place_in_the_order():
    assert {path.parent.name for path in layout.PACKAGE.glob("*/__init__.py")} <= set(ORDER)


def test_no_import_points_up():
    imports = read_imports(layout.PACKAGE)
    assert "ggml_flashrt.host.rig" in imports["ggml_flashrt.gates.e2e"]
    assert upward(imports) == []


@pytest.mark.parametrize("line", ["from ..gates import e2e", "import own.gates.e2e", "from own.gates.e2e import name"])
def test_a_planted_import_is_seen(tmp_path, line):
    for name, text in (("host/rig.py", f"def late():\n    {line}"), ("gates/e2e.py", "from own.host import rig")):
        (tmp_path / "own" / name).parent.mkdir(parents=True)
        (tmp_path / "own" / name).write_text(text)
    assert upward(read_imports(tmp_path / "own")) == [("own.host.rig", "own.gates.e2e")]
