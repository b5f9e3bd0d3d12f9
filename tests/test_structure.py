"""Check the package's architecture rules, and that the manual agrees with the code."""

import ast
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from functools import cache

import pytest

from fedasd.study import files
from tests.support import ROOT, list_built_in_queries, read_code_blocks

PACKAGE_DIRECTORY = ROOT / "fedasd"
FLOWER_PUBLIC_PACKAGES = ("flwr.app", "flwr.clientapp", "flwr.serverapp")
MAX_WALKTHROUGH_FUNCTION_LINES = 40

OUTCOME_TYPE_PACKAGES = ("fedasd.families", "fedasd.data", "fedasd.cohort")
OUTCOME_TYPE_LITERALS = {"binary", "continuous", "multiclass"}
OUTCOME_TYPE_FLAG = re.compile(r"\b_?is_(binary|continuous|multiclass|binomial|multinomial)$")
OUTCOME_TYPE_SELECTOR = re.compile(r"(\bdata\.(outcome|classes)|\bfamily\.name|\boutcome_type)$")
FAMILY_CLASS = re.compile(r"\b(Binomial|Gaussian|Multinomial)(Family)?\b")

PRIVACY_PACKAGES = ("fedasd.federation", "fedasd.study", "fedasd.data", "fedasd.deploy")
# These modules select a solver or an estimator, so they may test for privacy too.
PRIVACY_SELECTOR_MODULES = (
    "fedasd.analyses.associate.workflow",
    "fedasd.analyses.describe.__init__",
    "fedasd.analyses.normative.workflow",
    "fedasd.analyses.prediction.plan",
    "fedasd.analyses.prediction.workflow",
    "fedasd.analyses.psychometrics.workflow",
)
PRIVACY_FLAG = re.compile(r"\b_?is_private$")
PRIVACY_SELECTOR = re.compile(r"(\bprivacy\.epsilon|\['privacy'\](\['epsilon'\])?)$")
PRIVACY_CLASS = re.compile(r"\b(PrivateQuery|Noisy\w+|(Exact|Gaussian)Mechanism)\b")


@cache
def parse_package():
    """Return each module's syntax tree by dotted name. A package is `PACKAGE.__init__`."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    }


def parse_sources(sources):
    return {module: ast.parse(source) for module, source in sources.items()}


def is_within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def iter_imported_names(tree, module):
    """Yield every imported dotted name, including function-level and TYPE_CHECKING imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = module.split(".")[: -node.level] if node.level else []
            prefix = ".".join([*parents, *filter(None, [node.module])])
            yield from (f"{prefix}.{alias.name}" for alias in node.names)


def list_imports(trees):
    """Return (module, imported name) pairs, except the root package's lazy public exports."""
    return [
        (module, name)
        for module, tree in trees.items()
        if module != "fedasd.__init__"
        for name in iter_imported_names(tree, module)
    ]


def build_import_graph(trees):
    """Map each module to the modules in `trees` that it imports."""
    graph = {module: set() for module in trees}
    for module, name in list_imports(trees):
        parent = name.rpartition(".")[0]
        candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        graph[module].update([candidate for candidate in candidates if candidate in trees][:1])
    return graph


def find_reachable_modules(graph, module):
    """Return the modules that `module` imports, directly or transitively."""
    reachable, pending = set(), [module]
    while pending:
        unvisited = graph[pending.pop()] - reachable
        reachable |= unvisited
        pending += unvisited
    return reachable


def read_layer_order():
    """Return the layers of docs/architecture.md. Each may import only those after it."""
    blocks = read_code_blocks("architecture.md", "text")
    (listing,) = [block for block in blocks if block.startswith("fedasd/")]
    return ["__main__", *re.findall(r"^  (\w+)", listing, re.MULTILINE), "__version__"]


def find_upward_imports(trees):
    layers = read_layer_order()
    return [
        (module, name)
        for module, name in list_imports(trees)
        if name.startswith("fedasd.")
        and layers.index(name.split(".")[1]) < layers.index(module.split(".")[1])
    ]


def find_import_cycles(trees):
    """Return the sorted module names of each strongly connected component that has a cycle."""
    graph = build_import_graph(trees)
    reachable = {module: find_reachable_modules(graph, module) for module in graph}
    components = {
        tuple(sorted(other for other in reachable[module] if module in reachable[other]))
        for module in graph
    }
    return sorted(components - {()})


def get_analysis_name(module):
    """Return the directory under fedasd/analyses/ that contains `module`, or None."""
    match = re.match(r"fedasd\.analyses\.(\w+)\.", module)
    return match and match[1]


def find_cross_analysis_imports(trees):
    """Return the (module, analysis) imports through which one analysis depends on another.

    The module belongs to the dependent analysis, or is a shared module that it imports.
    """
    graph, violations = build_import_graph(trees), set()
    for analysis in set(map(get_analysis_name, graph)) - {None}:
        allowed_names = (None, analysis)
        subgraph = {
            module: {target for target in targets if get_analysis_name(target) in allowed_names}
            for module, targets in graph.items()
        }
        members = {module for module in graph if get_analysis_name(module) == analysis}
        importers = members.union(*(find_reachable_modules(subgraph, name) for name in members))
        violations |= {
            (module, get_analysis_name(target))
            for module in importers
            for target in graph[module] - subgraph[module]
        }
    return sorted(violations)


def list_tested_expressions(node):
    """Return the child expressions that `node` compares, branches on or uses as a lookup key."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.If() | ast.IfExp() | ast.While():
            return [node.test]
        case ast.comprehension():
            return node.ifs
        case ast.BoolOp():
            return node.values
        case ast.UnaryOp(op=ast.Not()):
            return [node.operand]
        case ast.Match():
            return [node.subject]
        case ast.MatchValue():
            return [node.value]
        case ast.Subscript():
            return [node.slice]
    return []


def is_variant_test(node, flag, selector, variant_class):
    """Return whether `node` reads a `flag`, tests a `selector` or checks for a `variant_class`."""
    match node:
        case ast.Attribute(attr=name, ctx=ast.Load()) | ast.Name(id=name, ctx=ast.Load()):
            return bool(flag.search(name))
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            return bool(variant_class.search(ast.unparse(classes)))
        case ast.MatchClass():
            return bool(variant_class.search(ast.unparse(node.cls)))
    return any(selector.search(ast.unparse(child)) for child in list_tested_expressions(node))


def is_outcome_type_test(node):
    operands = node.keys if isinstance(node, ast.Dict) else list_tested_expressions(node)
    elements = [element for operand in operands for element in getattr(operand, "elts", [operand])]
    has_literal = any(
        isinstance(element, ast.Constant) and element.value in OUTCOME_TYPE_LITERALS
        for element in elements
    )
    return has_literal or is_variant_test(
        node, OUTCOME_TYPE_FLAG, OUTCOME_TYPE_SELECTOR, FAMILY_CLASS
    )


def is_privacy_test(node):
    return is_variant_test(node, PRIVACY_FLAG, PRIVACY_SELECTOR, PRIVACY_CLASS)


def find_matching_lines(trees, predicate, allowed_packages):
    """Map each module outside `allowed_packages` to the lines where `predicate(node)` is true."""
    line_numbers = defaultdict(set)
    for module, tree in trees.items():
        if not is_within(module, allowed_packages):
            for node in filter(predicate, ast.walk(tree)):
                located_node = node.iter if isinstance(node, ast.comprehension) else node
                line_numbers[module].add(located_node.lineno)
    return {module: sorted(lines) for module, lines in line_numbers.items()}


def find_outcome_type_tests(trees):
    return find_matching_lines(trees, is_outcome_type_test, OUTCOME_TYPE_PACKAGES)


def find_privacy_tests(trees):
    return find_matching_lines(trees, is_privacy_test, PRIVACY_PACKAGES + PRIVACY_SELECTOR_MODULES)


def test_architecture_page_lists_every_layer():
    layers = {module.split(".")[1] for module in parse_package()}
    assert layers - {"__init__"} == set(read_layer_order()) - {"__version__"}


def test_modules_import_only_lower_layers():
    assert find_upward_imports(parse_package()) == []


@pytest.mark.parametrize(
    "source",
    [
        "import fedasd.cli",
        "def f():\n    import os, fedasd.runs.sweep as s",
        "from fedasd import deploy",
        "from ..report import page",
    ],
)
def test_upward_import_is_detected(source):
    assert find_upward_imports(parse_sources({"fedasd.models.linear": source}))


def test_modules_form_no_import_cycle():
    assert find_import_cycles(parse_package()) == []


@pytest.mark.parametrize(
    "source",
    [
        "import fedasd.a",
        "from fedasd import a",
        "from ..a import value",
        "def f():\n    from fedasd.a import value",
        "if TYPE_CHECKING:\n    from fedasd.a import Value",
    ],
)
def test_import_cycle_is_detected(source):
    sources = {
        "fedasd.a": "from fedasd.b import value",
        "fedasd.b.__init__": "from fedasd.b import c",
        "fedasd.b.c": "",
        "fedasd.d": "import fedasd.a, fedasd.b.c",
    }
    assert find_import_cycles(parse_sources(sources)) == []
    cycles = find_import_cycles(parse_sources(sources | {"fedasd.b.c": source}))
    assert cycles == [("fedasd.a", "fedasd.b.__init__", "fedasd.b.c")]


def test_no_analysis_imports_another():
    assert find_cross_analysis_imports(parse_package()) == []


@pytest.mark.parametrize(
    ("source", "importer"),
    [
        ("from fedasd.analyses import second", "first.fit"),
        ("from ..second.fit import value", "first.fit"),
        ("def f():\n    import fedasd.analyses.second.fit", "first.fit"),
        ("from fedasd.analyses.reexports import value", "reexports"),
    ],
)
def test_cross_analysis_import_is_detected(source, importer):
    sources = {
        "fedasd.analyses.first.fit": "from fedasd.analyses import shared",
        "fedasd.analyses.second.__init__": "from fedasd.analyses.second import fit",
        "fedasd.analyses.second.fit": "from fedasd.analyses import shared",
        "fedasd.analyses.reexports": "from fedasd.analyses.second.fit import value",
        "fedasd.analyses.shared": "",
    }
    assert find_cross_analysis_imports(parse_sources(sources)) == []
    trees = parse_sources(sources | {"fedasd.analyses.first.fit": source})
    assert find_cross_analysis_imports(trees) == [(f"fedasd.analyses.{importer}", "second")]


def test_outcome_type_is_tested_only_in_families_and_data():
    assert find_outcome_type_tests(parse_package()) == {}


@pytest.mark.parametrize(
    "source",
    [
        "x = 1 if study.data.outcome == name else 2",
        "x = kind in ('continuous', 'multiclass')",
        "x = count * study.is_binary",
        "x = LOSSES[study.data.outcome]",
        "x = {'binary': 'auc'}",
        "x = [arm for arm in arms if study.data.classes]",
        "x = isinstance(family, families.Binomial | None)",
        "x = family.name != name",
        "match study.data.outcome:\n    case _: pass",
    ],
)
def test_outcome_type_test_is_detected(source):
    trees = parse_sources({"fedasd.report.page": source, "fedasd.families.binomial": source})
    assert find_outcome_type_tests(trees) == {"fedasd.report.page": [1]}


def test_privacy_is_tested_only_in_the_allowed_modules():
    assert find_privacy_tests(parse_package()) == {}


@pytest.mark.parametrize(
    "source",
    [
        "if study.is_private: pass",
        "x = MODULES[is_private(point)]",
        "x = study.privacy.epsilon is None",
        "x = not study.privacy.epsilon",
        "x = 'epsilon' in point['study']['privacy']",
        "x = isinstance(mechanism, GaussianMechanism)",
    ],
)
def test_privacy_test_is_detected(source):
    trees = parse_sources({"fedasd.report.page": source, "fedasd.federation.client": source})
    assert find_privacy_tests(trees) == {"fedasd.report.page": [1]}


@pytest.mark.parametrize(
    "source",
    [
        "x = f'a {study.data.outcome} label at {study.privacy.epsilon}'",
        "x = cohort.outcome == 1",
        "x = [name for name in study.data.classes]",
        "write_atomically(path, content, private=True)",
    ],
)
def test_using_a_setting_without_branching_is_allowed(source):
    trees = parse_sources({"fedasd.report.page": source})
    assert find_outcome_type_tests(trees) == find_privacy_tests(trees) == {}


def test_coordinator_imports_no_data_reader():
    modules = "fedasd.deploy.coordinator.runner, fedasd.analyses.prediction.private"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    data_modules = {name.split(".")[2] for name in loaded_modules if "fedasd.data." in name}
    assert data_modules <= {"diagnostics", "folds", "normalization", "partition", "ranges"}


def test_only_engines_and_deploy_import_flower_internals():
    importers = {
        module
        for module, name in list_imports(parse_package())
        if is_within(name, ["flwr"]) and not is_within(name, FLOWER_PUBLIC_PACKAGES)
    }
    assert importers
    assert all(is_within(module, ["fedasd.engines", "fedasd.deploy"]) for module in importers)


def test_class_names_are_unique():
    nodes = [node for tree in parse_package().values() for node in tree.body]
    names = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    assert [name for name in names if names.count(name) > 1] == []


def test_public_functions_and_classes_have_docstrings():
    undocumented_names = [
        f"{module}.{node.name}"
        for module, tree in parse_package().items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and not node.name.startswith("_")
        and not ast.get_docstring(node)
    ]
    assert undocumented_names == []


def test_settings_page_lists_exactly_the_valid_settings():
    page = (ROOT / "docs/settings.md").read_text()
    documented_keys = re.findall(r"^\| `([a-z_.]+)` \|", page, re.MULTILINE)
    assert sorted(documented_keys) == sorted(files.list_setting_keys())


def test_privacy_page_lists_the_disclosure_of_every_query():
    page = (ROOT / "docs/privacy.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", page, re.MULTILINE))
    queries = [query for query, _ in list_built_in_queries() | list_built_in_queries(epsilon=1)]
    assert documented == {query.wire_name: query.describe_disclosure() for query in queries}


def test_architecture_walkthrough_names_short_existing_functions():
    page = (ROOT / "docs/architecture.md").read_text()
    steps = re.findall(r"^\d\. `(\w+)` in `([\w/.]+)`", page, re.MULTILINE)
    assert len(steps) == 5
    for name, path in steps:
        tree = ast.parse((PACKAGE_DIRECTORY / path).read_text())
        (function,) = [node for node in ast.walk(tree) if getattr(node, "name", None) == name]
        assert function.end_lineno - function.lineno < MAX_WALKTHROUGH_FUNCTION_LINES, name


def test_python_example_of_the_own_data_page_runs(generated_data_directory, tmp_path):
    shutil.copytree(generated_data_directory, tmp_path / "runs/demo/generated")
    (example,) = read_code_blocks("own-data.md", "python")
    stdout = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    assert "federated" in stdout and "sensitivity" in stdout


PROCESS_STATE_SCRIPT = """
import logging, sys, threading, warnings
import cv2, threadpoolctl, torch
from PIL import Image
import fedasd
import fedasd.models.network, fedasd.runs.simulation, flwr.serverapp.strategy, pandas, scipy.special

def capture_state():
    new_thread_counts = []
    thread = threading.Thread(target=lambda: new_thread_counts.append(torch.get_num_threads()))
    thread.start(), thread.join()
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return (
        torch.get_num_threads(), new_thread_counts, torch.get_rng_state().tolist(), pools,
        cv2.getNumThreads(), cv2.utils.logging.getLogLevel(), Image.MAX_IMAGE_PIXELS,
        list(warnings.filters), list(logging.getLogger("flwr").filters),
    )

torch.set_num_threads(3)
cv2.setNumThreads(3)
initial_state = capture_state()
settings = {"training.rounds": 1, "evaluation.folds": 2, "data.size": 20}
run = fedasd.run("facial", sys.argv[1], clients=3, settings=settings, report=False)
run.model().predict(sys.argv[1])
changed_values = [new for new, old in zip(capture_state(), initial_state) if new != old]
assert not changed_values, changed_values
"""


def test_library_calls_preserve_global_process_state(generated_data_directory, tmp_path):
    command = [sys.executable, "-c", PROCESS_STATE_SCRIPT, generated_data_directory / "photos"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert not any("mallopt" in path.read_text() for path in PACKAGE_DIRECTORY.rglob("*.py"))
