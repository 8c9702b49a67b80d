"""A module's syntax, reduced to what can change a step's result."""

import ast
import functools
import symtable
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_params"})
_OUR_DECORATORS = ("step", "workflow")
# On Python 3.11, two threads inside ast.parse can raise SystemError, which would fail a run.
_PARSING = threading.Lock()


class Piece(NamedTuple):
    """A definition or assignment in a form that is the same on every Python version."""

    text: str
    uses: frozenset[str]  # the names that it does not bind itself


class Module:
    def __init__(self, tree: ast.Module) -> None:
        self._functions: dict[tuple[str, int], list[ast.AST]] = defaultdict(list)
        self._statements: dict[str, list[ast.stmt]] = defaultdict(list)
        self._tree, statements = tree, _statements_in(tree)
        for node in statements:
            if isinstance(node, _FUNCTIONS):
                first_line = min(n.lineno for n in (node, *node.decorator_list))
                self._functions[node.name, first_line].append(node)
        for statement in _module_level(tree):
            for name in _bound_by(statement):
                self._statements[name].append(statement)
        self._strip = _Strip(self._decorator_names(statements))
        self._pieces: dict[tuple[ast.AST, bool], Piece] = {}

    def _decorator_names(self, statements: list[ast.AST]) -> set[str]:
        """`step`, and what stands for it: `import step as task`, `careful = step(retries=3)`."""
        names = set(_OUR_DECORATORS)
        for node in statements:
            if isinstance(node, ast.ImportFrom) and node.module == "wakelog":
                names |= {a.asname for a in node.names if a.asname and a.name in _OUR_DECORATORS}
            elif isinstance(node, ast.Assign) and _last_name(node.value) in names:
                names.update(_bound_by(node))
        return names

    def function(self, code: CodeType) -> Piece | None:
        """The function without its own name, which is matched apart. None if it cannot be told."""
        nodes = self._functions.get((code.co_name, code.co_firstlineno), [])
        if code.co_name == "<lambda>":
            nodes = [node for node in self._lambdas if node.lineno == code.co_firstlineno]
        return self._piece(nodes[0], anonymous=True) if len(nodes) == 1 else None

    @functools.cached_property
    def _lambdas(self) -> list[ast.Lambda]:
        return [node for node in ast.walk(self._tree) if isinstance(node, ast.Lambda)]

    def definitions(self, name: str) -> list[Piece]:
        return [self._piece(node, anonymous=False) for node in self._statements.get(name, ())]

    def _piece(self, node: ast.AST, *, anonymous: bool) -> Piece:
        if (node, anonymous) not in self._pieces:
            stripped = self._strip.visit(_copy(node))
            if anonymous and isinstance(stripped, _FUNCTIONS):
                stripped.name = "_"
            self._pieces[node, anonymous] = Piece(_dump(stripped), _free_names(stripped))
        return self._pieces[node, anonymous]


@functools.lru_cache(maxsize=64)
def parse(text: str) -> Module:
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):  # the import has shown them
            return Module(ast.parse(text))
    except (SyntaxError, ValueError):
        return Module(ast.Module([], []))


def _statements_in(tree: ast.AST) -> list[ast.AST]:
    """Like ast.walk, but several times quicker for leaving out the expressions."""
    found = [tree]
    for node in found:
        for field in ("body", "handlers", "cases", "orelse", "finalbody"):
            found += getattr(node, field, ())
    return found


def _copy(node: Any) -> Any:
    if isinstance(node, list):
        return [_copy(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _copy(value) for name, value in ast.iter_fields(node)}
    return ast.copy_location(type(node)(**fields), node)


def _module_level(node: ast.AST) -> Iterator[ast.stmt]:
    """Definitions and assignments, also those under a top-level `if`, `try`, `with` or loop."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (*_FUNCTIONS, ast.ClassDef, ast.Assign, ast.AugAssign, ast.AnnAssign)):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _module_level(child)


def _bound_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.Name(id=name):
            yield name
        case ast.Assign(targets=targets) | ast.Tuple(elts=targets) | ast.List(elts=targets):
            for target in targets:
                yield from _bound_by(target)
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target, value=ast.expr()):
            yield from _bound_by(target)
        case ast.Subscript(value=base) | ast.Attribute(value=base) | ast.Starred(value=base):
            yield from _bound_by(base)


def _last_name(node: ast.AST) -> str | None:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)


class _Strip(ast.NodeTransformer):
    """Removes docstrings, annotations and our own decorators."""

    def __init__(self, decorator_names: set[str]) -> None:
        self._ours = decorator_names

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _FUNCTIONS):
            node.returns = None
            ours = [i for i, d in enumerate(node.decorator_list) if _last_name(d) in self._ours]
            del node.decorator_list[: ours[-1] + 1 if ours else 0]  # those above wrap the step
        elif isinstance(node, ast.ClassDef):  # here an annotation declares a field
            for statement in node.body:
                if isinstance(statement, ast.AnnAssign) and statement.value is None:
                    statement.value = ast.Constant(...)
        elif isinstance(node, ast.arg):
            node.annotation = None
        node = super().generic_visit(node)
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if node.value is None:
            return None
        return self.generic_visit(ast.copy_location(ast.Assign([node.target], node.value), node))


def _dump(node: Any) -> str:
    """Like ast.dump, whose output changes with the Python version."""
    if isinstance(node, list):
        return f"[{','.join(map(_dump, node))}]"
    if isinstance(node, ast.Constant):
        return hex(node.value) if type(node.value) is int else ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return f"f{_dump(_merged_text(node.values))}"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{name}={_dump(value)}"
        for name, value in sorted(ast.iter_fields(node))
        if name not in _IGNORED_FIELDS and value is not None and value != []
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _merged_text(values: list[ast.expr]) -> list[Any]:
    """Parsers differ in how they cut an f-string's plain text."""
    merged: list[Any] = []
    for value in values:
        if not isinstance(value, ast.Constant):
            merged.append(value)
        elif merged and isinstance(merged[-1], str):
            merged[-1] += str(value.value)
        elif value.value:
            merged.append(value.value)
    return merged


def _free_names(node: ast.AST) -> frozenset[str]:
    for inner in ast.walk(node):  # valid only inside the enclosing function, which is not here
        if isinstance(inner, ast.Nonlocal):
            inner.__class__ = ast.Global  # type: ignore[assignment]
    try:
        tables = [symtable.symtable(ast.unparse(node), "<step>", "exec")]
    except (SyntaxError, ValueError):  # a top-level await, or an f-string that 3.11 cannot write
        return frozenset(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return frozenset(s.get_name() for s in symbols if s.is_global() and s.is_referenced())
