"""Lookup of built-in and user-defined models, readers, strategies and analyses by name.

Only `Plugins.load_sources` executes user code, and only the files that are passed to it. A name in
a study, a model file or a message selects among built-in modules and plug-ins that are loaded.
"""

import ast
import inspect
import os
import re
import secrets
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from difflib import get_close_matches
from functools import cached_property
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from fedasd.errors import FedasdError, RequestRejectedError, format_suggestion

Members = Mapping[str, Any]  # a module's namespace
PluginSource = str | os.PathLike | Callable[..., Any]

MODEL_HOOKS = ("compute_loss", "build_optimizer")
STRATEGY_HOOKS = ("train", "select_local_weights", "compute_rate_factor", "build_strategy")
# The variables and attributes through which a hook reaches the settings.
SETTINGS_VARIABLES = frozenset({"model", "training", "options", "site", "server"})
SETTINGS_HOOKS = ("build", "train", "aggregate", "build_strategy")  # by their first parameter
BULK_ACCESS_ATTRIBUTES = ("items", "keys", "values", "copy", "model_dump", "model_copy", "__dict__")


@dataclass(frozen=True)
class PluginRole:
    """One extension point: model, reader, strategy or analysis."""

    setting: str  # the dotted key of the setting that selects an implementation
    entry_point: str  # the function that an implementation must define
    built_in: dict[str, str]  # implementation name -> module name
    hooks: tuple[str, ...] = ()  # the optional functions
    entry_point_alternative: str = ""  # the hook that can replace `entry_point`

    @classmethod
    def from_package(
        cls,
        setting: str,
        entry_point: str,
        package: str,
        package_path: Iterable[str],
        hooks: tuple[str, ...] = (),
        entry_point_alternative: str = "",
    ) -> "PluginRole":
        """Create a role whose built-in implementations are the modules of `package`."""
        built_in = {
            module.name.replace("_", "-"): f"{package}.{module.name}"
            for module in iter_modules(package_path)
        }
        return cls(setting, entry_point, built_in, hooks, entry_point_alternative)


class FilePlugin:
    """A Python file, named by its stem. It is pickled as source, so a worker needs no copy."""

    def __init__(self, path: str, source: bytes, load_id: str = "") -> None:
        self.path, self.source, self.load_id = path, source, load_id or secrets.token_hex(8)
        self.name, self.digest = Path(path).stem, sha256(source).hexdigest()
        self._module = _execute_source(f"fedasd_plugin_{self.digest[:16]}", path, source)

    def __reduce__(self) -> tuple[type, tuple[str, bytes, str]]:
        return FilePlugin, (self.path, self.source, self.load_id)

    def get_members(self, role: PluginRole) -> Members | None:
        """Return the file's namespace, or None if it does not define `role.entry_point`."""
        names = role.entry_point, role.entry_point_alternative
        return vars(self._module) if any(map(self.has_member, names)) else None

    def has_member(self, name: str) -> bool:
        """Return whether the file defines or imports `name`."""
        return hasattr(self._module, name)

    @cached_property
    def read_names(self) -> frozenset[str] | None:
        """The settings that the file can read, by `_find_read_names`."""
        tree = ast.parse(self.source)
        functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        hook_names = {*SETTINGS_HOOKS, *MODEL_HOOKS, *STRATEGY_HOOKS}
        if any(map(self.has_member, hook_names - functions.keys())):  # an imported hook
            return None
        return _find_read_names(
            tree, [functions[name] for name in SETTINGS_HOOKS if name in functions]
        )

    def list_unreferenced_names(self) -> list[str]:
        """Return the public names that the file defines at its top level and never refers to."""
        tree, defined_names = ast.parse(self.source), []
        for statement in tree.body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                defined_names.append(statement.name)
            elif isinstance(statement, ast.Assign):
                defined_names += [n.id for n in statement.targets if isinstance(n, ast.Name)]
        referenced_names = {
            node.id
            for node in ast.walk(tree)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        }
        return [name for name in defined_names if name not in referenced_names and name[0] != "_"]


class FunctionPlugin:
    """A function that substitutes for a plug-in file of the same name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        # A function can depend on any variable, so a random digest makes every run distinct.
        self.digest = self.load_id = secrets.token_hex(32)
        namespace = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        self._members = {
            name: value
            for name, value in namespace.items()
            if name == "SETTINGS" or (isinstance(value, type) and is_dataclass(value))
        }

    def get_members(self, role: PluginRole) -> Members:
        """Return the function as `role.entry_point`, with its scope's queries and `SETTINGS`."""
        is_alternative = self.name == role.entry_point_alternative
        return self._members | {self.name if is_alternative else role.entry_point: self.function}

    @property
    def read_names(self) -> frozenset[str] | None:
        """The settings that the function can read, by `_find_read_names`."""
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(self.function)))
        except (OSError, SyntaxError):
            return None
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        return _find_read_names(tree, [] if self.name in MODEL_HOOKS else functions)


@dataclass(frozen=True)
class Plugins:
    """The plug-ins of one API call. There is no global registry."""

    loaded: tuple[FilePlugin | FunctionPlugin, ...] = ()

    @classmethod
    def load_sources(
        cls, sources: "Plugins | PluginSource | Iterable[PluginSource] | None"
    ) -> "Plugins":
        """Execute each file in `sources`, and wrap each function."""
        if isinstance(sources, Plugins):
            return sources
        if isinstance(sources, str | os.PathLike) or callable(sources):
            sources = [sources]
        loaded = tuple(map(_load_plugin, dict.fromkeys(sources or ())))
        names = [plugin.name for plugin in loaded]
        for name in names:
            if names.count(name) > 1:
                raise FedasdError(f"Two plug-ins are named {name!r}. Rename one.")
        return cls(loaded)

    @property
    def digests(self) -> dict[str, str]:
        """The digest of each plug-in's code, by plug-in name."""
        return {plugin.name: plugin.digest for plugin in self.loaded}

    @property
    def load_ids(self) -> tuple[str, ...]:
        """A cache key for one call. The same code may read other pretrained weights in the next."""
        return tuple(plugin.load_id for plugin in self.loaded)

    @property
    def has_functions(self) -> bool:
        """Whether any plug-in is a function instead of a file."""
        return any(isinstance(plugin, FunctionPlugin) for plugin in self.loaded)

    @property
    def function_modules(self) -> list[ModuleType]:
        """The modules that define the function plug-ins."""
        functions = (
            plugin.function for plugin in self.loaded if isinstance(plugin, FunctionPlugin)
        )
        return [module for module in map(inspect.getmodule, functions) if module]

    def find_members(self, role: PluginRole, name: str, extra_names: Iterable[str] = ()) -> Members:
        """Return the namespace of the plug-in or built-in module `name`.

        `extra_names` are valid values of `role.setting` that have no module. Errors list them too.
        """
        plugin = self._find_plugin(name)
        members = plugin.get_members(role) if plugin else None
        if members and name in role.built_in:
            raise RequestRejectedError(f"{role.setting}: {name!r} is built in. Rename the plug-in.")
        if members and isinstance(plugin, FunctionPlugin):
            hooks = self._list_hook_functions(role.hooks)
            return {hook.name: hook.function for hook in hooks if hook is not plugin} | {**members}
        if members:
            return members
        if name in role.built_in:
            return vars(import_module(role.built_in[name]))
        if plugin:
            raise RequestRejectedError(
                f"{role.setting}: the plug-in {name!r} must define `{role.entry_point}`."
            )
        valid_names = [*extra_names, *role.built_in]
        hint = format_suggestion(name, [*valid_names, *self.digests])
        raise RequestRejectedError(
            f"{role.setting}: {name!r} is not one of {', '.join(valid_names)}. If it is a plug-in, "
            f"load {name}.py with --plugin, or in a centre's `plugins` setting.{hint}"
        )

    def has_hook(self, name: str, hook: str) -> bool:
        """Return whether `name` is a loaded plug-in that has `hook`."""
        plugin = self._find_plugin(name)
        if isinstance(plugin, FilePlugin):
            return plugin.has_member(hook)
        return plugin is not None and bool(self._list_hook_functions([hook]))

    def can_read_setting(self, name: str, setting: str) -> bool:
        """Return False only if the plug-in `name` cannot read the field or option `setting`."""
        if (plugin := self._find_plugin(name)) is None:
            return True
        sources = [plugin]
        if isinstance(plugin, FunctionPlugin):
            sources += self._list_hook_functions(MODEL_HOOKS + STRATEGY_HOOKS)
        return any(source.read_names is None or setting in source.read_names for source in sources)

    def require_valid_hook_names(
        self, role: PluginRole, name: str, patterns: Mapping[str, str]
    ) -> None:
        """Reject code that is evidently meant as a hook of the plug-in `name`, but is never used.

        `patterns` maps each hook or declaration to a regular expression for its misnomers.
        """
        plugin = self._find_plugin(name)
        if isinstance(plugin, FilePlugin):
            unused_names, match = plugin.list_unreferenced_names(), re.search
        else:  # another function may be a model or a strategy that has such a word in its name
            match = re.fullmatch
            unused_names = [
                other.name
                for other in self.loaded
                if isinstance(other, FunctionPlugin) and other is not plugin
            ]
        for unused_name in unused_names if plugin else ():
            if unused_name in (*patterns, *SETTINGS_HOOKS, *MODEL_HOOKS, *STRATEGY_HOOKS):
                continue
            matches = get_close_matches(unused_name, patterns, cutoff=0.8) or [
                hook for hook, pattern in patterns.items() if match(pattern, unused_name, re.I)
            ]
            if matches:
                raise RequestRejectedError(
                    f"{role.setting}: `{unused_name}` of the plug-in {name!r} has no effect. "
                    f"Define it as `{matches[0]}` (see docs/extending.md), or remove it."
                )
        if not isinstance(plugin, FunctionPlugin):
            for hook in self._list_hook_functions(role.hooks):
                raise RequestRejectedError(
                    f"plugins: the function `{hook.name}` has no effect, since {role.setting}="
                    f"{name!r} is not a function plug-in. Define it in that plug-in's file."
                )

    def _find_plugin(self, name: str) -> FilePlugin | FunctionPlugin | None:
        return next((plugin for plugin in self.loaded if plugin.name == name), None)

    def _list_hook_functions(self, hooks: Iterable[str]) -> list[FunctionPlugin]:
        """Return the functions that are named as `hooks`. They extend the other functions."""
        plugins = map(self._find_plugin, hooks)
        return [plugin for plugin in plugins if isinstance(plugin, FunctionPlugin)]


def call_hook(hook: Callable[..., Any], *arguments: Any, **optional_arguments: Any) -> Any:
    """Call `hook` with `arguments`, and with the `optional_arguments` that it has parameters for.

    A required parameter of another name takes the first of those that no parameter names.
    """
    parameters = list(inspect.signature(hook).parameters.values())[len(arguments) :]
    keywords = {
        p.name: optional_arguments.pop(p.name) for p in parameters if p.name in optional_arguments
    }
    required_names = [
        p.name
        for p in parameters
        if p.name not in keywords and p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    keywords.update(zip(required_names, optional_arguments.values(), strict=False))
    return hook(*arguments, **keywords)


def _find_read_names(tree: ast.Module, hooks: list[ast.FunctionDef]) -> frozenset[str] | None:
    """Return the attribute names and strings in `tree`, which include each setting that it reads.

    Return None if it can read any, because it iterates over settings or passes them to other code.
    """
    nodes = list(ast.walk(tree))
    local_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    variables = {*SETTINGS_VARIABLES, *(arg.arg for hook in hooks for arg in hook.args.args[:1])}

    def holds_settings(node: ast.AST) -> bool:
        name = getattr(node, "id", None) or getattr(node, "attr", None)
        return name in variables and isinstance(getattr(node, "ctx", None), ast.Load)

    for node in nodes:
        if isinstance(node, ast.Assign) and holds_settings(node.value):
            variables.update(ast.unparse(target).rpartition(".")[2] for target in node.targets)
    for node in nodes:
        is_lookup = (
            isinstance(node, ast.Subscript | ast.Compare | ast.Assign | ast.Return)
            or (isinstance(node, ast.Attribute) and node.attr not in BULK_ACCESS_ATTRIBUTES)
            or (isinstance(node, ast.Call) and ast.unparse(node.func) in local_names)
        )
        if not is_lookup and any(map(holds_settings, ast.iter_child_nodes(node))):
            return None
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    return frozenset(attributes | {value for value in constants if isinstance(value, str)})


def _load_plugin(source: PluginSource) -> FilePlugin | FunctionPlugin:
    if inspect.isfunction(source):
        return FunctionPlugin(source)
    if not isinstance(source, str | os.PathLike):
        raise FedasdError(
            f"plugins: expected the path of a Python file or a function; got {type(source)}."
        )
    path = Path(source).expanduser()
    if path.suffix != ".py" or not path.is_file():
        raise FedasdError(f"{path}: no such Python file. Specify a plug-in path that ends in .py.")
    return FilePlugin(str(path), path.read_bytes().replace(b"\r\n", b"\n"))


def _execute_source(module_name: str, path: str, source: bytes) -> ModuleType:
    """Execute `source` once per process. The file is not read again, so the digest stays valid."""
    if module_name in sys.modules:
        return sys.modules[module_name]
    # `dataclasses` looks up a class's module in sys.modules.
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = path
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[module_name]
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == path]
        line_number = line_numbers[-1] if line_numbers else getattr(error, "lineno", 1)
        raise FedasdError(
            f"{path}, line {line_number}: {type(error).__name__}: {error}. Correct the plug-in."
        ) from None
    return module
