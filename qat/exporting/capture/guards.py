"""Records what the model's code asks about sizes under `torch.export`, since the graph holds only for those answers."""

import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.fx.traceback
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qat.engine.intercept.places import Place, here
from qat.exporting.capture.dynamic_shapes import Dimension
from qat.exporting.interface.conditions import Expression
from qat.support.overriding import overriding
from qat.support.torch_private import in_func_transform, name_of

#: The key under which each node of the graph has its `Place`, in `node.meta["custom"]`.
PLACE = "qat_place"
#: A runtime works out any other op's sizes for itself. With these, the sizes shape the graph around the op.
_SHAPING = ("split", "chunk", "unbind", "squeeze", "getitem", "setitem", "narrow", "pool")
#: torch's questions about strides come from here. They say nothing about the result.
_ON_LAYOUT = "torch._prims_common"
_FROM_SYMPY = {
    **{"Add": "add", "Mul": "mul", "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod"},
    **{"Equality": "eq", "Unequality": "ne", "And": "and", "Or": "or", "Min": "min", "Max": "max"},
    **{"StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt", "GreaterThan": "ge"},
    **{"IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "OpaqueUnaryFn_sqrt": "sqrt"},
    **{"CeilToInt": "ceil", "FloorToInt": "floor", "TruncToInt": "trunc", "RoundToInt": "round"},
}


class Guard(NamedTuple):
    """A condition on the free sizes that was true in the capture."""

    condition: Any
    place: Place
    #: Whether the model's own code branched on it. If not, the file may well be right where it is false.
    is_branch: bool


def as_expression(formula: Any, names: dict[Any, str]) -> Expression:
    """From sympy. Raises KeyError for a function that a file cannot store, or a symbol that is not in `names`."""
    if formula.is_Symbol:
        return names[formula]
    if formula.is_Number:
        return int(formula) if formula.is_Integer else float(formula)
    kind, operands = type(formula).__name__, [as_expression(each, names) for each in formula.args]
    if kind in ("ToFloat", "Identity"):
        return operands[0]
    if "Pow" in kind and operands[1] in (0.5, 2, 3):
        return ["sqrt", operands[0]] if operands[1] == 0.5 else ["mul", *operands[:1] * int(operands[1])]
    return [_FROM_SYMPY[kind], *operands]


class Guards(TorchFunctionMode):
    """Watches one capture. It also notes on each node of the graph where in the model it comes from."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Any, Guard] = {}
        #: For each dimension that the model's code has fixed: where.
        self.fixed_at: dict[Dimension, Place] = {}
        self.op: str | None = None
        #: The first op that ran under one of `torch.func`'s transforms.
        self.transformed: Place | None = None

    @contextmanager
    def watching(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        sizes: dict[Dimension, Any] = {
            (index, axis): size for index, x in enumerate(inputs) for axis, size in enumerate(x.shape)
        }
        self.open: dict[Dimension, Any] = {at: n.node for at, n in sizes.items() if isinstance(n, torch.SymInt)}
        with ExitStack() as stack:
            for node in itertools.islice(self.open.values(), 1):
                self.sizes, self.evaluate = node.shape_env, node.shape_env.evaluate_sym_node
                stack.enter_context(overriding(self.sizes, evaluate_sym_node=self._answer))
            with torch.fx.traceback.preserve_node_meta(), self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Inside `torch.cond` and its like.
            return func(*args, **(kwargs or {}))
        outer, self.op = self.op, name_of(func)
        try:
            if self.transformed is None and in_func_transform():
                self.transformed = here()
            if self.op == "squeeze":
                self._note_squeezed(*args, **(kwargs or {}))
            with torch.fx.traceback.annotate({PLACE: str(here())}):
                return func(*args, **(kwargs or {}))
        finally:
            self.op = outer

    def _note_squeezed(self, input: Tensor, *dims: Any, **named: Any) -> None:
        """torch takes a free size to be more than 1 without asking."""
        chosen = torch.tensor([*dims, *named.values()]).flatten().tolist() if dims or named else range(input.dim())
        for size in (input.shape[axis] for axis in chosen if input.dim()):
            if isinstance(size, torch.SymInt):
                bool(size == 1)

    def _answer(self, question: Any, *args: Any, **kwargs: Any) -> Any:
        import sympy

        formula, known = question.expr, len(self.sizes.guards)
        answer = self.evaluate(question, *args, **kwargs)
        is_new = len(self.sizes.guards) > known
        for dimension in [at for at, node in self.open.items() if node.expr.is_number] if is_new else ():
            self.fixed_at[dimension] = here()
            del self.open[dimension]
        if formula.free_symbols and self._matters():
            is_yes_or_no = question.pytype is bool
            condition = (formula if answer else sympy.Not(formula)) if is_yes_or_no else sympy.Eq(formula, answer)
            if condition not in self.found:
                self.found[condition] = Guard(condition, here(), is_new and self.op is None)
        return answer

    def _matters(self) -> bool:
        if self.op is not None and not any(word in self.op for word in _SHAPING):
            return False
        stack = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        callers = [name for name in itertools.islice(stack, 14) if name != __name__]
        if self.op is not None:
            return not any(name.startswith(_ON_LAYOUT) for name in callers)
        # A marker asks for the sizes that its layer takes, and a runtime refuses others by itself.
        return not next((name for name in callers if not name.startswith("torch")), "").startswith("qat.exporting")

    def remaining(self) -> list[Guard]:
        """The guards that are still about free sizes, now that some sizes have been fixed or found equal."""
        replaced = (guard._replace(condition=self.sizes.replace(guard.condition)) for guard in self.found.values())
        return [guard for guard in replaced if guard.condition.free_symbols]
