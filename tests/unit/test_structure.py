"""The rules by which a newcomer can find things in the package."""

import ast
import collections
import graphlib

import grimp
from harness import ROOT

FILES = [path for path in (ROOT / "nbddp").rglob("*.py") if path.name != "__init__.py"]


def twice(names):
    return sorted(name for name, count in collections.Counter(names).items() if count > 1)


def test_no_name_of_a_file_or_a_class_is_used_twice():
    trees = [ast.parse(path.read_text("utf-8")) for path in FILES]
    assert twice(path.name for path in FILES) == []
    assert twice(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)) == []


def test_there_is_no_import_circle_even_in_functions_or_annotations():
    graph = grimp.build_graph("nbddp", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(FILES)
