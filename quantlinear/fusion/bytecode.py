"""What a module's forward does with its children, read from its bytecode.

Bytecode is there when source is not, and is what really runs. Only a few patterns are recognised; any other,
including those of a future Python, ends a run of calls and so leaves layers unfused.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple

_PADDING = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


class Step(NamedTuple):
    # "apply" is `self.name(variable)`, "call" any other call of `self.name`, and "read" any other use of it.
    kind: Literal["apply", "call", "read", "load", "store", "global", "invoke", "branch", "write", "other"]
    name: str = ""
    variable: str = ""


@cache
def steps_of(forward: Callable[..., Any]) -> tuple[Step, ...]:
    """The forward under its decorators; empty if it is not a Python method."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or code.co_argcount == 0:
        return ()
    this = Step("load", code.co_varnames[0])
    steps: list[Step] = []
    for step in (step for instruction in dis.get_instructions(code) for step in _decode(instruction)):
        if step.kind in ("call", "read"):
            if steps[-1:] == [this]:
                steps[-1] = step
            else:
                steps.append(Step("write" if _is_in_place(step.name) else "other"))
        elif step == Step("invoke", "1") and [before.kind for before in steps[-2:]] == ["call", "load"]:
            steps[-2:] = [Step("apply", steps[-2].name, steps[-1].name)]
        else:
            steps.append(step)
    return tuple(steps)


def _decode(instruction: dis.Instruction) -> Iterator[Step]:
    name, value = instruction.opname, instruction.argval
    if instruction.is_jump_target or instruction.opcode in _JUMPS:
        yield Step("branch")
    if "FAST" in name or "DEREF" in name:
        # From Python 3.13, one instruction may load or store two variables.
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
        for verb, variable in zip(verbs, value if isinstance(value, tuple) else (value,), strict=False):
            yield Step("load" if verb == "LOAD" else "store", variable)
    elif name in ("LOAD_METHOD", "LOAD_ATTR"):
        is_call = name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and (instruction.arg or 0) & 1)
        yield Step("call" if is_call else "read", value)
    elif name == "LOAD_GLOBAL":
        yield Step("global", value)
    elif name in ("CALL", "CALL_METHOD"):
        yield Step("invoke", str(value))
    elif name.startswith(("INPLACE_", "STORE_")) or (name == "BINARY_OP" and "=" in instruction.argrepr):
        yield Step("write")
    elif name in ("POP_TOP", "LOAD_SPECIAL") or "WITH" in name:
        yield Step("write")  # a call made for its effect, or the edge of a `with` block
    elif name not in _PADDING:
        yield Step("other")


def _is_in_place(method: str) -> bool:
    return method.endswith("_")


def asks_for_its_class(forward: Callable[..., Any]) -> bool:
    """Whether it uses `super()`, or tests what `self` is: a stand-in would not give the same answer."""
    code, steps = inspect.unwrap(forward).__code__, steps_of(forward)
    tests = {
        (Step("global", name), Step("load", code.co_varnames[0])) for name in ("isinstance", "type", "id")
    }
    return (
        "super" in code.co_names
        or Step("read", "__class__") in steps
        or not tests.isdisjoint(pairwise(steps))
    )


def only_called(steps: Collection[Step]) -> set[str]:
    """The attributes of `self` that the forward calls, and uses in no other way."""
    called = {step.name for step in steps if step.kind in ("apply", "call")}
    return called - {step.name for step in steps if step.kind == "read"}


def shared_input_runs(steps: Collection[Step], linears: Collection[str]) -> Iterator[list[str]]:
    """Runs of `linears` applied to one variable, with no branch, write or other use of it between them."""
    run: list[str] = []
    variable = None
    for step in steps:
        if step.kind == "apply" and step.name in linears:
            if step.variable != variable or step.name in run:
                yield run
                run, variable = [], step.variable
            run.append(step.name)
        elif (
            step.kind in ("branch", "write")
            or (step.kind in ("load", "store") and step.name == variable)
            or (step.kind == "apply" and step.variable == variable)
        ):
            yield run
            run, variable = [], None
    yield run
