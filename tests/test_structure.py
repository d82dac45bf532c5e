"""Rules for src/ that the linters cannot state."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src/tcsched"
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}  # public, despite the underscore
KINDS = ast.Import, ast.ImportFrom, ast.Attribute, ast.Call, ast.Module, ast.ClassDef


@pytest.fixture(scope="module")
def trees():
    paths = sorted(SOURCE.rglob("*.py"))
    return {str(path.relative_to(SOURCE)): ast.parse(path.read_bytes()) for path in paths}


def repeated_classes(trees):
    homes = defaultdict(list)
    for path, tree in trees.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path)
    return [f"class {name}: {' '.join(paths)}" for name, paths in homes.items() if len(paths) > 1]


def private_uses(trees):
    """Each use of a `_name` that only other modules define. Other libraries' names are let be."""
    scans = {path: _scan(tree) for path, tree in trees.items()}
    ours = set().union(*(defined for defined, _ in scans.values())) - NAMED_TUPLES
    return [
        f"{path}:{line}: {name}"
        for path, (defined, used) in scans.items()
        for line, name in sorted(used)
        if name.startswith("_") and not name.endswith("__") and name in ours and name not in defined
    ]


def _scan(tree):
    """The names that a module defines, and the attributes and imported names that it uses."""
    defined, used, libraries = set(), set(), set()
    for node in (node for node in ast.walk(tree) if type(node) in KINDS):
        match node:
            case ast.ImportFrom(module=module) if module.startswith("tcsched"):
                used |= {(node.lineno, alias.name) for alias in node.names}
            case ast.Import() | ast.ImportFrom():
                libraries |= {x.asname or x.name.partition(".")[0] for x in node.names}
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name) if _root(node) not in libraries:
                used.add((node.lineno, name))
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                used.add((node.lineno, name))
            case ast.Module(body) | ast.ClassDef(body=body):
                defined |= {name for statement in body for name in _bound(statement)}
    return defined, used


def _root(node):
    return _root(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def _bound(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def test_no_class_name_is_defined_twice(trees):
    assert repeated_classes(trees) == []


def test_no_module_uses_a_private_name_of_another(trees):
    assert private_uses(trees) == []


def test_breaches_are_found():
    owner = "_LIMIT = 1\nclass A:\n  def f(self, other): self._x = other._x"
    user = """from tcsched.owner import _LIMIT
import torch
class A(Base):
    def g(self, a):
        a._x = torch._x + a._asdict()
        self._x
        getattr(a, "_x")"""
    trees = {"owner": ast.parse(owner), "user": ast.parse(user)}
    assert private_uses(trees) == ["user:1: _LIMIT", "user:5: _x", "user:6: _x", "user:7: _x"]
    assert repeated_classes(trees) == ["class A: owner user"]
