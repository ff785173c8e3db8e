"""JMESPath expressions over a call and its history.

JMESPath reads a field that is not there as null, and drops it from lists, so a renamed field would make most rules
hold. Here, reading one raises CannotCheck, unless the expression itself provides for its absence.
"""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jmespath
from jmespath import functions, visitor
from jmespath.exceptions import JMESPathError

from otel_trajeval.errors import did_you_mean
from otel_trajeval.policy.calls import Call, require_left_out, require_no_lookalike
from otel_trajeval.policy.history import History
from otel_trajeval.policy.results import CannotCheck, shown
from otel_trajeval.util.json import canonical, loads

Node = Any
"""A node of the parsed expression: its type, value and children."""

_LITERALS = "Write a number as `100`, in backticks, and text as 'text', in single quotes"
# Only the first child of these nodes is read from the root. The others are read from its value.
_CHAINS = {
    "subexpression", "index_expression", "projection", "value_projection", "filter_projection", "flatten", "pipe",
}  # fmt: skip
_PATHS = ("subexpression", "index_expression", "pipe")
_ROOT = object()
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d|\d\d:\d\d")
_MAX_WORK = 2_000_000
"""A unit is a node visited, a value built, or 100 characters of text built."""
_BUILDERS = {"multi_select_list", "multi_select_dict", "projection", "value_projection", "filter_projection", "flatten"}
TOO_MUCH_WORK = "its expression takes too much work"


class _Absent(CannotCheck):
    """An expression read a field or an index that is not there."""

    def __init__(self, node: Node, container: Any) -> None:
        name = node["value"] if node["type"] == "field" else f"item {node['value']} of a list"
        super().__init__(f"it reads {name}, which is absent")
        self.node, self.container = node, container


class _Functions(functions.Functions):
    def __init__(self, history: History) -> None:
        self._history = history

    @functions.signature({"types": ["string", "object"], "variadic": True})
    def _func_result(self, tool: str, arguments: dict[str, Any] | None = None) -> Any:
        return self._history.last_success(tool, arguments or {}).recorded_result

    @functions.signature({"types": ["string", "object"], "variadic": True})
    def _func_called(self, tool: str, arguments: dict[str, Any] | None = None) -> bool:
        return self._history.called(tool, **arguments or {})

    @functions.signature({"types": ["array"]}, {"types": ["array"]})
    def _func_subset(self, part: list[Any], whole: list[Any]) -> bool:
        texts = set(map(canonical, whole))
        return all(canonical(item) in texts or _is_among(item, whole) for item in part)

    @functions.signature({"types": ["array", "string"]}, {"types": []})
    def _func_contains(self, subject: list[Any] | str, item: Any) -> bool:
        return item in subject if isinstance(subject, str) else _is_among(item, subject)


class _Interpreter(visitor.TreeInterpreter):
    """The library's interpreter, made to raise CannotCheck wherever it would guess."""

    def __init__(self, history: History, call: Call | None, entry: str) -> None:
        super().__init__(visitor.Options(custom_functions=_Functions(history)))
        self._history, self._call, self._entry = history, call, entry
        self.compared: list[str] = []
        """What each value that was compared turned out to be, as in "total was 40"."""
        self._work = 0

    def visit(self, node: Node, value: Any) -> Any:
        """Evaluate a node, and count the work, since a few characters can double a list again and again."""
        self._spend(1)
        answer = super().visit(node, value)
        if node["type"] in _BUILDERS or (node["type"] == "function_expression" and node["value"] != "result"):
            pending = [answer]
            while pending:
                item = pending.pop()
                self._spend(1 + len(item) // 100 if isinstance(item, str) else 1)
                pending += item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        return answer

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise CannotCheck(TOO_MUCH_WORK)

    def run(self, node: Node, *, may_be_absent: bool = False) -> Any:
        try:
            answer = self._or_null(node, _ROOT) if may_be_absent else self.visit(node, _ROOT)
        except (ValueError, TypeError, ArithmeticError):
            raise CannotCheck("a value that it needs is null or of another type") from None
        self._history.require_true(answer)
        return answer

    def visit_field(self, node: Node, value: Any) -> Any:
        name = node["value"]
        if value is _ROOT:
            if name == "args" and self._call:
                return self._call.recorded_arguments
            return self._history.state if name == "state" else dict(self._history.attributes)
        if not isinstance(value, dict) or name not in value:
            raise _Absent(node, value)
        return value[name]

    def visit_index(self, node: Node, value: Any) -> Any:
        if not isinstance(value, list) or not -len(value) <= node["value"] < len(value):
            raise _Absent(node, value)
        return value[node["value"]]

    def visit_projection(self, node: Node, value: Any) -> Any:
        return self._project(node, self._list(node, value))

    def visit_filter_projection(self, node: Node, value: Any) -> Any:
        items = self._list(node, value)
        return self._project(node, [item for item in items if _is_true(self.visit(node["children"][2], item))])

    def visit_value_projection(self, node: Node, value: Any) -> Any:
        if not isinstance(fields := self.visit(node["children"][0], value), dict):
            raise CannotCheck("a value that it reads as an object is not one")
        return self._project(node, list(fields.values()))

    def visit_function_expression(self, node: Node, value: Any) -> Any:
        children = node["children"]
        if node["value"] == "not_null":
            for child in children[:-1]:
                if (found := self._or_null(child, value, default=children[-1])) is not None:
                    return found
            return self.visit(children[-1], value)
        arguments = [self.visit(child, value) for child in children]
        if node["value"] == "join":
            self._spend(len(arguments[0]) * len(arguments[1]) // 100)
        # A value has one placeholder throughout a run, so a placeholder still finds the call that it was given to.
        if node["value"] not in ("result", "called", "keys", "values"):
            self._history.require_true(arguments)
        answer = super().visit_function_expression(node | {"children": list(map(_literal, arguments))}, value)
        if answer is None and node["value"] == "to_number":
            raise CannotCheck("a value that it reads as a number is not one")
        return answer

    def visit_comparator(self, node: Node, value: Any) -> Any:
        tests_for_null = node["value"] in ("eq", "ne") and _literal(None) in node["children"]
        read = self._or_null if tests_for_null else self.visit
        left, right = sides = [read(child, value) for child in node["children"]]
        self._history.require_true(sides)
        if value is _ROOT:
            if (left is None or right is None) and not tests_for_null:
                raise CannotCheck("a value that it compares is null")
            read_sides = (pair for pair in zip(node["children"], sides, strict=True) if pair[0]["type"] != "literal")
            self.compared += [f"{self._label(child)} was {shown(side)}" for child, side in read_sides]
        if node["value"] in ("eq", "ne"):
            return _equal(left, right) is (node["value"] == "eq")
        return super().visit_comparator(node | {"children": list(map(_literal, _orderable(sides)))}, value)

    def visit_not_expression(self, node: Node, value: Any) -> Any:
        return not _is_true(self._truth(node["children"][0], value))

    def visit_or_expression(self, node: Node, value: Any) -> Any:
        return self._either(node, value, settles=True)

    def visit_and_expression(self, node: Node, value: Any) -> Any:
        return self._either(node, value, settles=False)

    def _either(self, node: Node, value: Any, *, settles: bool) -> Any:
        """Evaluate `||` or `&&`. One side can settle the answer though the other is unknown, whichever comes first."""
        first, second = node["children"]
        try:
            answer = self._truth(first, value, beside=second)
        except CannotCheck as unknown:
            other = self.visit(second, value)
            # Another field may stand in for an absent one. A constant would only hide that it is missing.
            stands_in = isinstance(unknown, _Absent) and _is_true(other) is settles
            if second["type"] != "literal" and (other is settles or stands_in):
                return other
            raise
        return answer if _is_true(answer) is settles else self._truth(second, value)

    def _truth(self, node: Node, value: Any, beside: Node = None) -> Any:
        """Evaluate an operand of `!`, `||` or `&&`, where an argument that was left out counts as false.

        The rule says that the argument is optional if `beside`, the other operand, is a default or goes on to read it.
        """
        if beside and node["type"] == "not_expression":
            return not _is_true(self._truth(node["children"][0], value, beside))
        try:
            return self.visit(node, value)
        except _Absent as absent:
            if not (_is_path(node) and self._is_argument(node)):
                raise
            optional = bool(beside) and (beside["type"] == "literal" or _contains(beside, absent.node))
            self._require_left_out(absent, optional=optional)
            return None

    def _or_null(self, node: Node, value: Any, default: Node = None) -> Any:
        """Evaluate a path that the rule says may be absent, by comparing it with null or by giving a `default`."""
        try:
            return self.visit(node, value)
        except _Absent as absent:
            # In a result, the rule speaks only for the last field, and a constant is no substitute for evidence.
            spoken_for = absent.node is _last(node) and not (default and default["type"] == "literal")
            if not (_is_path(node) and (spoken_for or self._is_argument(node))):
                raise
            self._require_left_out(absent, optional=True)
            return None

    def _require_left_out(self, absent: _Absent, *, optional: bool) -> None:
        name, container, call = absent.node["value"], absent.container, self._call
        is_field = absent.node["type"] == "field"
        if call and call.readable and container is call.arguments and is_field:
            require_left_out(name, call, self._entry, self._history.parameters, optional=optional)
        elif container is not None and not isinstance(container, dict if is_field else list):
            raise absent
        elif is_field and container:
            if not (optional or (call and call.parameters.has_nested(name))):
                raise absent
            require_no_lookalike(name, container)

    def _is_argument(self, path: Node) -> bool:
        """Whether an expression is a plain path into the call's arguments, such as `args.options.force`."""
        while path["type"] in _PATHS and all(map(_is_path, path["children"][1:])):
            path = path["children"][0]
        return bool(self._call and path["type"] == "field" and path["value"] == "args")

    def _label(self, node: Node) -> str:
        """Name a value by the field or function that gave it."""
        last = _last(node)
        if last["type"] == "field":
            return f"args.{last['value']}" if node["children"][:-1] == [_parse("args")] else str(last["value"])
        if last["type"] == "function_expression":
            return f"{last['value']}()"
        return f"item {last['value']}" if last["type"] == "index" else "the value"

    def _list(self, node: Node, value: Any) -> list[Any]:
        if not isinstance(items := self.visit(node["children"][0], value), list):
            raise CannotCheck("a value that it reads as a list is not one")
        return items

    def _project(self, node: Node, items: list[Any]) -> list[Any]:
        values = [self.visit(node["children"][1], item) for item in items]
        if any(value is None for value in values):
            raise CannotCheck("a list that it reads has a null in it")
        return values


def _is_true(value: Any) -> bool:
    """Truth as JMESPath defines it, in which zero is true."""
    return bool(value) or type(value) in (int, float)


def _equal(left: Any, right: Any) -> bool:
    """Compare two values. Raises CannotCheck where they differ in shape, since they could then never be equal."""
    if left is None or right is None:
        return left is right
    if any(isinstance(side, float) and math.isnan(side) for side in (left, right)):
        raise CannotCheck("a value that it compares is not a number")
    if any(isinstance(left, shape) != isinstance(right, shape) for shape in (bool, list, dict)):
        raise CannotCheck("it compares values of different types")
    return bool(left == right if type(left) is type(right) else as_number(left) == as_number(right))


def _is_among(item: Any, values: list[Any]) -> bool:
    same_type = (value for value in values if type(value) is type(item))
    return item in same_type or any(_equal(item, value) for value in values)


def _orderable(sides: list[Any]) -> list[Any]:
    """Return both as numbers, or as ISO dates or times. Other text has no useful order: "$395" comes before "$40"."""
    numbers = list(map(as_number, sides))
    if all(type(number) is int or (type(number) is float and not math.isnan(number)) for number in numbers):
        return numbers
    if all(isinstance(side, str) and _DATE_OR_TIME.match(side) for side in sides):
        return sides
    raise CannotCheck("it orders values that are neither numbers nor ISO dates")


def as_number(value: Any) -> Any:
    """Return the number that a text spells, and any other value as it is."""
    try:
        number = loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
    return number if type(number) is int or (type(number) is float and math.isfinite(number)) else value


def evaluate(source: str, history: History, *, may_be_absent: bool = False) -> Any:
    """Return the value of an expression about the run. With `may_be_absent`, a last field that is absent gives None."""
    return _Interpreter(history, None, "*").run(_parse(source), may_be_absent=may_be_absent)


def objection(source: str, call: Call | None, history: History, entry: str = "*") -> str | None:
    """Return None if a condition on a call, or on the run, is true, and otherwise a phrase that says it is false.

    `entry` is the tool name or pattern under which the condition is written.
    """
    interpreter, tree = _Interpreter(history, call, entry), _parse(source)
    answer = interpreter.run(tree)
    # `args.coupon && ...` gives null where there is no coupon.
    if not isinstance(answer, bool) and not (answer is None and tree["type"] == "and_expression"):
        raise CannotCheck("its condition gave neither true nor false")
    compared = f", since {' and '.join(dict.fromkeys(interpreter.compared))}" if interpreter.compared else ""
    return None if answer else f"{' '.join(source.split())} is false{compared}"


def validate(source: str, roots: tuple[str, ...]) -> str:
    """Raise ValueError for the mistakes that JMESPath itself would meet only in a run, or never."""
    try:
        tree = _parse(source)
    except (JMESPathError, RecursionError) as error:
        column = getattr(error, "lex_position", None) or getattr(error, "lexer_position", 0)
        raise ValueError(f"not valid JMESPath at column {(column or 0) + 1}. {_LITERALS}") from None
    for name in _root_names(tree):
        if name not in roots:
            raise ValueError(f"{name} is not known here. Start from {', '.join(roots)} or result(). {_LITERALS}")
    _validate_functions(tree)
    return source


@lru_cache(maxsize=1024)
def _parse(source: str) -> Node:
    return _negating_whole_paths(jmespath.compile(source).parsed)


def _negating_whole_paths(node: Node) -> Node:
    """Read `!args.force` as `!(args.force)`. The library reads it as `(!args).force`, which is always null."""
    children = [_negating_whole_paths(child) if isinstance(child, dict) else child for child in node["children"]]
    if node["type"] in _CHAINS - {"pipe"} and children[0]["type"] == "not_expression":
        path = node | {"children": [*children[0]["children"], *children[1:]]}
        return children[0] | {"children": [_negating_whole_paths(path)]}
    return node | {"children": children}


def _literal(value: Any) -> Node:
    return {"type": "literal", "value": value, "children": []}


def _children(node: Node) -> list[Node]:
    return [child for child in node["children"] if isinstance(child, dict)]


def _contains(tree: Node, node: Node) -> bool:
    return tree == node or any(_contains(child, node) for child in _children(tree))


def _last(path: Node) -> Node:
    return _last(path["children"][-1]) if path["type"] in _PATHS else path


def _is_path(node: Node) -> bool:
    """Whether an expression ends by reading one field or one index."""
    return _last(node)["type"] in ("field", "index")


def _root_names(node: Node) -> Iterator[str]:
    if node["type"] == "field":
        yield node["value"]
    elif node["type"] in ("current", "identity"):
        yield "@"
    elif node["type"] != "expref":
        for child in _children(node)[: 1 if node["type"] in _CHAINS else None]:
            yield from _root_names(child)


def _validate_functions(node: Node) -> None:
    if node["type"] == "function_expression":
        table: dict[str, Any] = _Functions.FUNCTION_TABLE
        name, given = node["value"], len(node["children"])
        if name not in table:
            raise ValueError(f"there is no function {name}. {did_you_mean(name, table)}")
        signature = table[name]["signature"]
        most = 2 if name in ("result", "called") else given if signature[-1].get("variadic") else len(signature)
        if not len(signature) <= given <= most:
            raise ValueError(f"{name}() cannot take {given} arguments. Check its brackets and commas")
    for child in _children(node):
        _validate_functions(child)
