"""How patches are made and taken off, and that nothing else makes any."""

import ast
import importlib.util
import inspect
import sys
import types
from contextlib import ExitStack
from pathlib import Path

import pytest

import tflaunch.worker
from in_process import Left
from tflaunch.worker.core.upstream import overwrite
from tflaunch.worker.patches import ending, registry
from tflaunch.worker.patches.registry.patch import Missing, Patch

WORKER = Path(tflaunch.worker.__file__).parent
LIBRARY = """
def double(x): return 2 * x
def triple(x): return 3 * x
class Base:
    def __init__(self): pass
    def value(self): return 1
    @classmethod
    def make(cls, x): return cls, x
class Child(Base):
    def value(self): return 5
class Heir(Base):
    pass
"""


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", module := types.ModuleType("library"))
    exec(LIBRARY, vars(module))
    return module


def one_more(original, *args):
    return original(*args) + 1


def test_a_patch_wraps_each_of_its_names_until_it_is_undone(library):
    before = dict(vars(library))
    with ExitStack() as undo:
        Patch("library:double,triple", one_more, why="a test").apply(undo)
        Patch("library:Heir.value", one_more, why="a test").apply(undo)
        Patch("library:Base.make", lambda original, x: original(-x), why="a test").apply(undo)
        assert (library.double(2), library.triple(2), library.Heir().value(), library.Base().value()) == (5, 7, 2, 1)
        assert library.Base.make(1) == library.Base().make(1) == (library.Base, -1)
    assert vars(library) == before and "value" not in vars(library.Heir)
    assert library.Child.make(1) == (library.Child, 1)


def test_overrides_are_wrapped_once_also_in_classes_that_come_later(library):
    with ExitStack() as undo:
        Patch("library:Base.value", one_more, how="overrides", why="a test").apply(undo)
        late = type("Late", (library.Child,), {"value": lambda self: 10})
        assert [cls().value() for cls in (library.Heir, library.Child, library.Child, late)] == [2, 6, 6, 11]
    assert [cls().value() for cls in (library.Heir, library.Child, late)] == [1, 5, 10]


@pytest.mark.parametrize("how", ["wrap", "overrides", "set"])
@pytest.mark.parametrize("target", ["library:gone", "library:Base.value,gone", "library:Gone.value", "gone:double"])
def test_a_missing_target_is_an_error_and_changes_nothing(library, target, how):
    with pytest.raises(Missing, match=target):
        Patch(target, one_more, how=how, why="a test").apply(ExitStack())
    assert library.Base().value() == 1


def test_the_run_is_refused_with_the_name_of_what_is_missing(monkeypatch, library):
    monkeypatch.delattr("keras.layers.BatchNormalization._moments")
    with ExitStack() as undo, pytest.raises(Left, match=r"change keras:layers\.BatchNormalization\._moments, which"):
        registry.apply("keras", undo)
    with pytest.raises(Left, match=r"change library:Base\._renamed, which"):
        overwrite(library.Base(), _renamed=1)


def test_undoing_the_patches_of_keras_leaves_every_target_as_it_was(patched, worker):
    def targets():
        found = [patch.resolve() for group in registry.table("keras").values() for patch in group]
        return [inspect.getattr_static(owner, name) for owner, names in found for name in names]

    worker(input="shard", probe=(1, 0))
    before = targets()
    with patched():
        assert sum(old is not new for old, new in zip(before, targets(), strict=True)) > 80
    assert targets() == before


def test_the_modules_that_count_as_training_exist():
    assert all(map(importlib.util.find_spec, ending.TRAINING))


def assignments_to_imports(path):
    tree = ast.parse(path.read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    imported = {(name.asname or name.name).partition(".")[0] for node in imports for name in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            owner = node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr", "overwrite"):
            owner = node.args[0]
        else:
            continue
        if ast.unparse(owner).partition(".")[0] in imported:
            yield f"{path.relative_to(WORKER)}: {ast.unparse(node)}"


def test_nothing_but_the_registry_sets_an_attribute_of_what_it_imports():
    found = [line for path in WORKER.rglob("*.py") for line in assignments_to_imports(path)]
    assert found == ["startup/script.py: sys.argv"]
