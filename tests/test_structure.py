"""Rules of the source that `lint-imports` cannot state."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

import selfsup

SOURCE = Path(selfsup.__file__).parent


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("selfsup", cache_dir=None)


def test_no_modules_import_each_other_in_a_circle(graph):
    """Imports under TYPE_CHECKING and inside functions count too."""
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_each_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path.relative_to(SOURCE)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_only_tasks_know_the_classes_of_their_models(graph):
    own = {kind.__module__ for kind in map(selfsup.MODELS.lookup, selfsup.MODELS.names())}
    own = {name for name in own if name.startswith("selfsup.tasks.")}
    own |= {"selfsup.tasks.detection.detector", "selfsup.models.classifier"}
    askers = {name for module in own for name in graph.find_modules_that_directly_import(module)}
    assert {name for name in askers if not name.startswith("selfsup.tasks.")} == set()
