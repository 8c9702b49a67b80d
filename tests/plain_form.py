"""Rewriting async workflow code for `wakelog.sync`, so that one test serves both forms.

With `--form plain`, each test module is rewritten as it is loaded, and so is each `flow.py` that a
test writes. Workflows and the helpers that they call lose `async` and `await`, and the calls that
they give to `parallel` and `race` become partials. Steps stay as they are, as `wakelog.sync`
allows. A test whose workflows use `asyncio` has no plain form, and is left out.
"""

import ast
import re
import sys
import textwrap

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

import rig
from wakelog.identity.syntax import FUNCTIONS, WithoutAsync, last_name

# Parts of the ids of tests that the rewriting does not suit.
ASYNC_ONLY = (
    # They are about coroutines, or about what only the async form refuses.
    "test_valid_for_needs_a_block",
    "test_misuse_fails_the_run_with_the_cure",
    "test_outside_a_run_they_do_nothing",
    "test_outside_a_workflow_a_step_just_runs",
    "test_bad_settings_are_refused_where_they_are_written",
    "test_every_attempt_gets_its_own_copy_of_the_arguments_as_they_were_at_the_call",
    # They use asyncio, or make their calls, in code that is not seen to be the workflow's.
    "test_a_grant_covers_what_follows_a_join",
    "test_whatever_a_branch_raises_fails_the_run_once",
    "test_a_stop[raising",
)

# Starting processes would take minutes. The simulation and `tests/sync` kill plain workflows.
_STARTS_A_PROCESS = re.compile(r"\.(cli|json|python|run_until_killed)\(|project\.start\(")
_AWAITABLE_NAMES = {"wait_for"} | {  # The first is a fixture.
    f"wakelog.{name}"
    for name in ("approval", "child", "parallel", "pipeline", "race", "receive", "shell", "sleep")
}
_PARTIAL = ast.parse("__import__('functools').partial", mode="eval").body
# In a step that is still async, a call of `wakelog.sync` has already given its value.
_AS_AWAITABLE = ast.parse(
    "lambda value: value if hasattr(value, '__await__') else __import__('asyncio').sleep(0, value)",
    mode="eval",
).body


def _is_marked(function, word):
    return any(last_name(decorator) == word for decorator in function.decorator_list)


def _workflow_code(tree):
    """Find the async functions that are workflows, or that workflow code names and are no steps."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.AsyncFunctionDef)]
    found = [function for function in functions if _is_marked(function, "workflow")]
    helpers = [function for function in functions if not function.decorator_list]
    for function in found:
        calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
        stages = [arg for call in calls if last_name(call) == "pipeline" for arg in call.args]
        stages += (call.args[0] for call in calls if last_name(call) == "map")
        named = set(map(last_name, [*calls, *stages]))
        found += [helper for helper in helpers if helper.name in named and helper not in found]
    return found


def _partial(function, args, keywords=()):
    return ast.Call(_PARTIAL, [function, *args], list(keywords))


class _Rewriter(WithoutAsync):
    def __init__(self, tree):
        self._workflow_code, self._is_in_workflow = _workflow_code(tree), False
        functions = (node for node in ast.walk(tree) if isinstance(node, FUNCTIONS))
        self._awaitable = _AWAITABLE_NAMES | {
            function.name
            for function in functions
            if isinstance(function, ast.AsyncFunctionDef) or _is_marked(function, "step")
        }
        waits = (node for node in ast.walk(tree) if isinstance(node, ast.Await | ast.withitem))
        awaited = [getattr(node, "value", None) or node.context_expr for node in waits]
        for node in awaited:
            awaited += [node.body, node.orelse] if isinstance(node, ast.IfExp) else []
        self._awaited = set(awaited)
        races = (node for node in awaited if last_name(node) == "race")
        self._racing = {call for race in races for call in getattr(race, "args", ())}

    def generic_visit(self, node):
        if self._is_in_workflow:
            return super().generic_visit(node)
        return ast.NodeTransformer.generic_visit(self, node)

    def visit_AsyncFunctionDef(self, node):
        outer, self._is_in_workflow = self._is_in_workflow, node in self._workflow_code
        node, self._is_in_workflow = self.generic_visit(node), outer
        return node

    def visit_Await(self, node):
        if not self._is_in_workflow:
            return ast.Await(ast.Call(_AS_AWAITABLE, [self.visit(node.value)], []))
        value = self.generic_visit(node)
        return ast.Call(value, [], []) if isinstance(value, ast.Name) else value

    def visit_Call(self, node):
        """Put off each call of workflow code that is not awaited where it stands."""
        if not self._is_in_workflow or node in self._awaited:
            return self.generic_visit(node)
        match self.generic_visit(node):
            case ast.Call(ast.Name("map"), [function, items]) if self._gives_calls(function):
                over = ast.comprehension(ast.Name("_each", ast.Store()), items, [], 0)
                return ast.ListComp(_partial(function, [ast.Name("_each", ast.Load())]), [over])
            case ast.Call(function, args, keywords) if node in self._racing or self._gives_calls(
                function
            ):
                return _partial(function, args, keywords)
        return node

    def _gives_calls(self, function):
        return ast.unparse(function) in self._awaitable

    def visit_Import(self, node):
        if any(alias.name.partition(".")[0] == "wakelog" for alias in node.names):
            node.names.append(ast.alias("wakelog.sync", "wakelog"))
        return node


def _rewritten(tree):
    return ast.fix_missing_locations(_Rewriter(tree).visit(tree))


def rewritten_text(source):
    return ast.unparse(_rewritten(ast.parse(source))) + "\n"


def has_plain_form(source):
    """Say whether no workflow code in some source uses asyncio."""
    nodes = (node for function in _workflow_code(ast.parse(source)) for node in ast.walk(function))
    return not any(isinstance(node, ast.Name) and node.id == "asyncio" for node in nodes)


class Project(rig.Project):
    """A project that is written and edited in its async form, and saved in its plain form."""

    def write(self, source):
        return self._save(rig.PRELUDE + textwrap.dedent(source))

    def edit(self, old, new):
        assert old in self._source
        return self._save(self._source.replace(old, new))

    def _save(self, source):
        if not has_plain_form(source):
            pytest.skip("its workflow uses asyncio")
        self._source = source
        self.file.write_text(rewritten_text(source))
        return self


class Module(pytest.Module):
    """A test module in its plain form, with only the tests that have one."""

    def collect(self):
        tests = super().collect()
        return [test for test in tests if not any(part in test.name for part in ASYNC_ONLY)]

    def _getobj(self):
        text = self.path.read_text()
        tree = ast.parse(text)
        functions = [node for node in tree.body if isinstance(node, FUNCTIONS)]
        async_only = {
            function.name for function in functions if not has_plain_form(ast.unparse(function))
        }
        for function in functions:
            needs = {function.name, *(fixture.arg for fixture in function.args.args)}
            is_left_out = needs & async_only or _STARTS_A_PROCESS.search(ast.unparse(function))
            if function.name.startswith("test_") and is_left_out:
                tree.body.remove(function)
        module = sys.modules[self.path.stem] = rig.empty_module(self.path.stem, self.path)
        rewrite_asserts(_rewritten(tree), text.encode())
        exec(compile(tree, self.path, "exec"), vars(module))
        return module
