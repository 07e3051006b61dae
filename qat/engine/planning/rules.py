"""Applies a `QConfigMapping` to traced ops, and refuses rules that match nothing."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from qat.config.mapping import ObjectType, QConfigMapping
from qat.config.names import lineage, parent, require_module
from qat.config.qconfig import QConfig
from qat.engine.ops.table import BY_FUNCTION
from qat.engine.planning.plan import BY_MAPPING
from qat.engine.tracing.graph import Graph, Node
from qat.support.errors import ConfigError, nearest
from qat.support.torch_private import own_children


class Choice(NamedTuple):
    """The qconfig that the mapping gives an op, and the rule that it comes from."""

    qconfig: QConfig | None
    #: For `describe`: the rule that chose it.
    rule: str
    #: Whether the rule names this op itself. The op is then quantized even if its neighbours are float.
    specific: bool = False
    is_global: bool = False
    #: For `describe`: why there is no qconfig.
    reason: str = BY_MAPPING
    #: Whether the rule leaves the scheme to the planner, and asks nothing of the activations.
    is_auto: bool = False

    @property
    def excludes(self) -> bool:
        """Whether a rule other than the global one keeps the op in float."""
        return self.qconfig is None and not self.is_global


def _type_name(object_type: ObjectType) -> str:
    return object_type if isinstance(object_type, str) else getattr(object_type, "__name__", str(object_type))


def _op_name(object_type: Any) -> str | None:
    if isinstance(object_type, type):
        return None
    rows = BY_FUNCTION.get(object_type)
    return rows[0].name if rows else _type_name(object_type).strip("_")


def _is_a(module: nn.Module, object_type: ObjectType) -> bool:
    if isinstance(object_type, str):
        return any(kind.__name__ == object_type for kind in type(module).__mro__)
    return isinstance(object_type, type) and isinstance(module, object_type)


def _is_single_op(module: nn.Module) -> bool:
    """Whether the module is one of torch's own leaf modules, such as `nn.ReLU`, and so stands for one op."""
    return not own_children(module) and type(module).forward.__module__.startswith("torch.nn.modules")


class Rules:
    """Finds the strongest rule of a mapping for each module and each traced op."""

    def __init__(self, mapping: QConfigMapping, modules: dict[str, nn.Module], graph: Graph) -> None:
        self.mapping, self.modules, self.graph = mapping, modules, graph
        self.op_types = {_op_name(kind): kind for kind in mapping.object_types}
        self.call_rules: dict[int, Choice] = {}
        self.op_rules: dict[int, Choice] = {}
        self.module_rules: dict[str, tuple[Choice | None, Choice | None]] = {}
        self._check()
        for (name, kind, index), qconfig in mapping.call_orders.items():
            self._place_order_rule(name, kind, index, qconfig)

    def _check(self) -> None:
        for name in (*self.mapping.names, *(key[0] for key in self.mapping.call_orders)):
            require_module("The qconfig rule for", name, self.modules)
        for pattern in self.mapping.name_regexes:
            if not any(re.match(pattern, name) for name in self.modules):
                hint = nearest(pattern, self.modules)
                raise ConfigError(f"The pattern {pattern!r} matches the start of no module's name. {hint}")
        ops = {node.name for node in self.graph.nodes.values() if node.call}
        for kind in self.mapping.object_types.keys() - self.mapping.optional_types:
            if _op_name(kind) not in ops and not any(_is_a(m, kind) for m in self.modules.values()):
                known = ops | {type(module).__name__ for module in self.modules.values()}
                name = _type_name(kind)
                raise ConfigError(f"The qconfig rule for type {name!r} matches nothing. {nearest(name, known)}")

    def _place_order_rule(self, name: str, kind: ObjectType, index: int, qconfig: QConfig | None) -> None:
        choice = Choice(qconfig, f"order {name!r}, {_type_name(kind)}, {index}", specific=True)
        children = [c for c in self.graph.calls.values() if c.module and parent(c.module) == name]
        calls = [call.id for call in children if call.method == "forward" and _is_a(self.modules[call.module], kind)]
        ops = [n for n in self.graph.nodes.values() if n.call and n.module == name and n.name == _op_name(kind)]
        self.call_rules.update(dict.fromkeys(calls[index : index + 1] if index >= 0 else (), choice))
        self.op_rules.update({node.id: choice for node in ops if node.index == index})
        count = max([len(calls), *Counter(node.call.id for node in ops if node.call).values()])
        if not 0 <= index < count:
            raise ConfigError(
                f"The qconfig rule for call {index} of {_type_name(kind)} in {name!r} matches nothing: "
                f"that module makes {count} such calls, counted from 0."
            )

    def _by_name(self, module: str) -> Choice | None:
        for name in lineage(module):
            if name in self.mapping.names:
                specific = name == module and _is_single_op(self.modules[module])
                return Choice(self.mapping.names[name], f"name {name!r}", specific)
        for pattern, qconfig in self.mapping.name_regexes.items():
            if re.match(pattern, module):
                return Choice(qconfig, f"regex {pattern!r}")
        return None

    def _by_type(self, module: str) -> Choice | None:
        for name in lineage(module):
            instance = self.modules.get(name)
            kinds = [kind for kind in self.mapping.object_types if instance is not None and _is_a(instance, kind)]
            if instance is not None and kinds:
                classes = [cls.__name__ for cls in type(instance).__mro__]
                kind = min(kinds, key=lambda kind: classes.index(_type_name(kind)))
                specific = name == module and _is_single_op(instance)
                return Choice(self.mapping.object_types[kind], f"type {_type_name(kind)}", specific)
        return None

    def _of_module(self, module: str) -> tuple[Choice | None, Choice | None]:
        if module not in self.module_rules:
            self.module_rules[module] = self._by_name(module), self._by_type(module)
        return self.module_rules[module]

    def for_module(self, module: str) -> Choice:
        by_name, by_type = self._of_module(module)
        return by_name or by_type or Choice(self.mapping.global_qconfig, "global", is_global=True)

    def for_op(self, node: Node) -> Choice:
        if node.id in self.op_rules:
            return self.op_rules[node.id]
        for call in self.graph.enclosing(node) if self.call_rules else ():
            if call.id in self.call_rules:
                return self.call_rules[call.id]._replace(specific=_is_single_op(self.modules[call.module]))
        by_name, by_type = self._of_module(node.module)
        kind = self.op_types.get(node.name)
        by_op = None
        if kind is not None and not _is_single_op(self.modules[node.module]):
            by_op = Choice(self.mapping.object_types[kind], f"type {_type_name(kind)}", specific=True)
        choice = by_name or by_type or by_op or self.for_module(node.module)
        # A stronger rule changes how a requested op is quantized, and does not withdraw the request.
        requested = any(c and c.specific and c.qconfig is not None for c in (by_name, by_type, by_op))
        qconfig = choice.qconfig
        if qconfig is not None and qconfig.scheme == "auto":
            qconfig = replace(qconfig, scheme="dynamic" if node.role == "recurrent" else "static")
            choice = choice._replace(is_auto=qconfig.activations == QConfig().activations)
        return choice._replace(qconfig=qconfig, specific=requested)
