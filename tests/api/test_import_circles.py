"""No package has a long circle of imports. Type-only imports and those in functions count."""

import ast

import pytest

from support import ROOT

SOURCES = sorted([*ROOT.glob("core/src/*/"), *ROOT.glob("plugins/*/src/*/")])
PACKAGES = [path for path in SOURCES if (path / "__init__.py").exists()]


def imports_in(package):
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in package.rglob("*.py")
    }
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                whole = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {one if one in files else node.module for one in whole}
    return {name: found & files.keys() for name, found in graph.items()}


def largest_circle(graph):
    reach = {name: set(found) for name, found in graph.items()}
    for middle in graph:
        for name in graph:
            if middle in reach[name]:
                reach[name] |= reach[middle]
    return max(({other for other in reach[n] if n in reach[other]} for n in graph), key=len)


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_at_most_three_files_import_each_other(package):
    circle = largest_circle(imports_in(package))
    assert len(circle) <= 3, sorted(circle)


def test_a_circle_through_a_type_only_import_is_found(tmp_path):
    package = tmp_path / "ring"
    package.mkdir()
    lines = {
        "a": "from ring import b",
        "b": "import ring.c",
        "c": "def f():\n    from ring.d import x",
        "d": "if TYPE_CHECKING:\n    from ring.a import y",
        "e": "import ring.a",
    }
    for name, line in lines.items():
        (package / f"{name}.py").write_text(line)
    assert largest_circle(imports_in(package)) == {"ring.a", "ring.b", "ring.c", "ring.d"}
