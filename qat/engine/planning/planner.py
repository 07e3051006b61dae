"""Turns the traced graph, the mapping and the target into a plan."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from qat.config.mapping import QConfigMapping
from qat.config.names import lineage
from qat.config.qconfig import Activations, QConfig, Scheme, Weights
from qat.config.runtimes import Kernels, kernels_of
from qat.config.targets import target_named
from qat.engine.planning.equalization import with_factors
from qat.engine.planning.float_share import float_share
from qat.engine.planning.fusion import Dataflow, Group
from qat.engine.planning.off_limits import fixed_filters, near_singularities
from qat.engine.planning.placement import Placement
from qat.engine.planning.plan import (
    BESIDE_A_GATE,
    SLOWER_IN_INT8,
    Call,
    Fold,
    Input,
    Layer,
    Plan,
    Quantizer,
    Site,
    Status,
)
from qat.engine.planning.recurrent import plan_recurrence
from qat.engine.planning.rules import Choice, Rules
from qat.engine.planning.slower_in_int8 import slower_in_int8
from qat.engine.planning.unsupported import require_supported
from qat.engine.tracing.graph import Graph, Node, Value
from qat.numerics.gates import GATE_RANGE, GATED_OPS
from qat.support.errors import ConfigError
from qat.support.torch_private import own_parameters


def make_plan(
    graph: Graph,
    modules: dict[str, nn.Module],
    mapping: QConfigMapping,
    runtime: str,
    target: str,
    roots: tuple[str, ...],
) -> Plan:
    """Decides how each traced op runs.

    Args:
        graph: What tracing found.
        modules: The modules under the roots, by name.
        mapping: The user's rules.
        runtime: The name of the runtime, whose kernels decide what is int8.
        target: The name of the CPU kind, which limits the weights.
        roots: The submodules that are prepared.
    """
    kernels = kernels_of(runtime)
    plan = _Planner(graph, modules, mapping, target, kernels).plan(roots)
    if not kernels.supports_all_schemes:
        require_supported(graph, plan, runtime)
    plan = replace(plan, takes_gradients=graph.takes_gradients, runtime=runtime, traced_in_eval=graph.traced_in_eval)
    return replace(plan, float_share=float_share(graph, plan, kernels), knows_gates=True)


class _Planner:
    """Builds one plan: first the output quantizers, then the layers and the sites, and last the equalization groups."""

    def __init__(
        self, graph: Graph, modules: dict[str, nn.Module], mapping: QConfigMapping, target: str, kernels: Kernels
    ) -> None:
        self.graph, self.modules, self.target, self.kernels = graph, modules, target, kernels
        self.rules = Rules(mapping, modules, graph)
        self.ops = [node for node in graph.nodes.values() if node.call is not None]
        self.choices = {node.id: self.rules.for_op(node) for node in self.ops}
        for node in fixed_filters(graph):
            choice = self.choices[node.id]
            if choice.qconfig and choice.rule != f"name {node.module!r}" and not choice.rule.startswith("order"):
                self.choices[node.id] = Choice(None, choice.rule, is_global=True, reason="a fixed filter")
        self.flow = Dataflow(graph, self.choices, kernels)
        self.placement = Placement(self.flow)
        self.overruled: dict[Node, tuple[Scheme, str]] = {}
        self._overrule(self._overruled_schemes())
        if kernels.rounds_outputs and any(note == BESIDE_A_GATE for _, note in self.overruled.values()):
            # The product is float now, which leaves the layers that feed it between float ops.
            self._overrule(dict.fromkeys(self._overruled_schemes(), ("dynamic", BESIDE_A_GATE)))
        self.names = _site_names(self.ops)
        self.quantizers: list[Quantizer] = []
        self.outputs: dict[Node, int] = {}
        self.shared_inputs: dict[Any, int] = {}

    def plan(self, roots: tuple[str, ...]) -> Plan:
        quantized = [group for group in self.flow.groups.values() if self._qconfig(group.head)]
        groups = [group for group in quantized if not group.head.recurrence]
        for group in groups:
            if self.placement.has_output_range(group):
                self.outputs[group.tail] = self._output_quantizer(group)
        layers = self._layers()
        sites = {node: site for group in groups for node, site in self._group_sites(group, layers).items()}
        ids = itertools.count(max(*self.graph.nodes, *self.graph.calls) + 1)
        expanded = {g.head: self._recurrent_sites(g.head, ids) for g in quantized if g.head.recurrence}
        # The plan leaves out arithmetic on integers, scalars and constants, unless a forward pass looks it up.
        site_and_call_ids = set(self.graph.flow.edges.values())
        listed = [n for n in self.ops if n.id in site_and_call_ids or (n.dimensions > 0 and not n.constant)]
        calls = sorted(self.graph.calls.values(), key=lambda call: not call.in_eval)
        read_by_recurrent = {e.quantizer for each in expanded.values() for site in each for e in site.inputs}
        quantizers, factor_groups = with_factors(self.flow, sites, self.quantizers, read_by_recurrent)
        return Plan(
            self.target,
            roots,
            tuple(site for n in listed for site in expanded.get(n) or [sites.get(n) or self._plain_site(n)]),
            quantizers,
            tuple(Call(c.id, c.module, (c.whole.name, c.whole.role) if c.whole else None, c.method) for c in calls),
            tuple((*key, next_id) for key, next_id in self.graph.flow.edges.items()),
            tuple(sorted(self.graph.flow.unrolled)),
            self._lenient_modules([*sites, *expanded]),
            factor_groups,
            tuple(sorted(self.graph.caching)),
        )

    def _overrule(self, schemes: dict[Node, tuple[Scheme, str]]) -> None:
        self.overruled |= schemes
        for node, (scheme, _) in schemes.items():
            qconfig = replace(self._qconfig(node) or QConfig(), scheme=scheme)
            self.choices[node.id] = self.choices[node.id]._replace(qconfig=qconfig)
        if schemes:
            self.placement = Placement(self.flow)

    def _overruled_schemes(self) -> dict[Node, tuple[Scheme, str]]:
        """The layers that `auto` does not make static, each with its scheme and the reason."""
        schemes: dict[Node, tuple[Scheme, str]]
        schemes = dict.fromkeys(slower_in_int8(self.placement), ("weight_only", SLOWER_IN_INT8))
        singular = set(near_singularities(self.graph)) if self.kernels.rounds_outputs else set()
        for head, group in self.flow.groups.items():
            if not (head.weight and head in self.placement.static and self.choices[head.id].is_auto):
                continue
            is_lone_product = head.kind == "product" and self.placement.stands_alone(group)
            if group.tail in singular:
                schemes[head] = "dynamic", "a static layer's result would be rounded, which can make infinities"
            elif is_lone_product and self.kernels.rounds_outputs:
                schemes[head] = "dynamic", "between float ops, a static layer would convert twice"
            elif (is_lone_product or self.kernels.rounds_outputs) and self._reads_gated_product(head):
                schemes[head] = "dynamic", BESIDE_A_GATE
        return schemes

    def _reads_gated_product(self, layer: Node) -> bool:
        """Whether its input is the product of two whole activations, as in a decoder's gated MLP."""
        origins = self.flow.origins(layer.inputs[0])
        if (
            self.graph.takes_gradients
            or layer.kind != "product"
            or len(origins) != 1
            or origins[0].name != "mul"
            or len(origins[0].shape) < 3
        ):
            return False
        operands = [each for values in origins[0].inputs for each in self.flow.producers(values)]
        return sum(not each.constant and each.shape == origins[0].shape for each in operands) == 2

    def _qconfig(self, node: Node) -> QConfig | None:
        return self.choices[node.id].qconfig

    def _activations(self, node: Node) -> Activations:
        return (self._qconfig(node) or QConfig()).activations

    def _add(self, quantizer: Quantizer) -> int:
        self.quantizers.append(quantizer)
        return len(self.quantizers) - 1

    def _output_quantizer(self, group: Group) -> int:
        head, spec = group.head, self._activations(group.head)
        if head.op is not None and head.op.fixed_range is not None and spec.fixed_range is None:
            spec = replace(spec, fixed_range=head.op.fixed_range, symmetric=False, limits=(0, spec.steps))
        floor, ceiling = (None if math.isinf(b) else b for b in group.tail.clamp or (-math.inf, math.inf))
        useful = self.flow.useful_range(group.tail)
        return self._add(Quantizer(f"{self.names[head]} output", head.module, spec, floor, ceiling, useful))

    def _gate(self, node: Node) -> tuple[int, ...]:
        if node.name not in self.kernels.gated:
            return ()
        gate = GATED_OPS[node.name]
        ranges = {"gate input": gate.input_range, **({"gate": GATE_RANGE} if gate.multiplies else {})}
        specs = {name: Activations(fixed_range=bounds) for name, bounds in ranges.items()}
        return tuple(self._add(Quantizer(f"{self.names[node]} {n}", node.module, spec)) for n, spec in specs.items())

    def _arriving_grid(self, values: set[Value]) -> int | None:
        """The quantizer whose grid these values are on already, if there is one."""
        origins = self.flow.origins(values)
        return self.outputs.get(origins[0]) if len(origins) == 1 else None

    def _inputs(self, node: Node) -> tuple[Input, ...]:
        """The quantizer of each operand. Ops that read the same float value with the same settings share one."""
        slots = list(enumerate(node.inputs))
        if node.weight is not None:
            slots = slots[1:2] if node.weight.left else slots[:1]
        spec = replace(self._activations(node), fixed_range=None)
        inputs = []
        for slot, values in slots:
            if any(producer in self.flow.masked for producer in self.flow.producers(values)) and not node.weight:
                continue
            grid = self._arriving_grid(values)
            multiplies = node.weight or node.recurrence
            too_fine = grid is not None and multiplies and self.quantizers[grid].spec.steps > spec.steps
            if grid is not None and not too_fine:
                inputs.append(Input(slot, grid, own=False))
                continue
            # Behind an op that several branches run, each reader gets the values of its own branch.
            by_branch = any(map(self.graph.is_merged, self.flow.producers(values)))
            key = (frozenset(values), spec, node if by_branch else None)
            if key not in self.shared_inputs:
                suffix = f" {slot}" if len(slots) > 1 else ""
                name = f"{self.names[node]} input{suffix}"
                self.shared_inputs[key] = self._add(Quantizer(name, node.module, spec))
            inputs.append(Input(slot, self.shared_inputs[key], own=True))
        return tuple(inputs)

    def _layers(self) -> dict[Node, Layer]:
        users: dict[str, list[Node]] = {}
        for node in self.flow.groups:
            if node.weight is not None:
                users.setdefault(node.weight.name or self.names[node], []).append(node)
        layers = {}
        for name, nodes in users.items():
            spec = self._weight_spec(name, nodes)
            for node in nodes if spec else ():
                assert spec is not None and node.weight is not None
                fold, weight = self._fold(self.flow.groups[node]), node.weight
                layout: Any = {"groups": weight.groups, "moves_channels": weight.moves_channels}
                layout["coverage"] = weight.coverage
                if self._scheme(node) == "dynamic":
                    layout["by_row"] = self.kernels.dynamic_by_row
                    layout["equalize"] = self._activations(node).equalize and not weight.left
                layers[node] = Layer(name, weight.shape, self._scheme(node), spec, weight.left, fold, **layout)
        return layers

    def _scheme(self, node: Node) -> Any:
        scheme = (self._qconfig(node) or QConfig.static()).scheme
        # A lookup has no arithmetic to do in int8.
        no_kernel = node.kind == "lookup" or (scheme == "dynamic" and node.kind not in self.kernels.dynamic)
        return "weight_only" if no_kernel and scheme != "float16" else scheme

    def _weight_spec(self, name: str, nodes: list[Node]) -> Weights | None:
        """One grid for all users of a weight, so that tied weights stay one tensor."""
        qconfigs = [self._qconfig(node) for node in nodes]
        storage = [qconfig and (qconfig.scheme == "float16", qconfig.weights) for qconfig in qconfigs]
        for node, stored in zip(nodes, storage, strict=True):
            if stored != storage[0] and node.module != nodes[0].module:
                first, second = (f"{self.names[n]} ({self.choices[n.id].rule})" for n in (nodes[0], node))
                raise ConfigError(
                    f"The weight {name!r} is tied between {first} and {second}, whose rules conflict. "
                    "Give both the same qconfig."
                )
        spec = next((qconfig.weights for qconfig in qconfigs if qconfig), None)
        if spec and spec.limits and spec.limits[0] < self.kernels.lowest_weight:
            spec = replace(spec, limits=(self.kernels.lowest_weight, spec.limits[1]))
        multiplies = any(self._scheme(node) in ("static", "dynamic") for node in nodes)
        return spec.capped(target_named(self.target).weight_peak) if spec and multiplies else spec

    def _fold(self, group: Group) -> Fold | None:
        if not group.folded:
            return None
        node = group.folded[-1]
        around_layer = {call.id for call in self.graph.enclosing(group.head)}
        within = next((call.id for call in self.graph.enclosing(node) if call.id in around_layer), None)
        if (traced := node.batch_norm) is None:
            steps = tuple(affine.step for each in group.affine for affine in each.affine if affine)
            return Fold(node.id, group.affine[0].module, (), 0.0, False, within, steps)
        return Fold(node.id, node.module, traced.tensors, traced.eps, traced.live, within)

    def _site(self, node: Node, status: Status, note: str = "", **more: Any) -> Site:
        rule, output = self.choices[node.id].rule, self.outputs.get(node)
        return Site(node.id, self.names[node], node.module, node.name, status, rule, note, output=output, **more)

    def _group_sites(self, group: Group, layers: dict[Node, Layer]) -> dict[Node, Site]:
        head, layer = group.head, layers.get(group.head)
        if head in self.placement.static:
            site = self._site(head, "int8", inputs=self._inputs(head), layer=layer, gate=self._gate(head))
        elif layer is not None:
            status: Any = layer.scheme
            site = self._site(head, status, self.overruled[head][1] if head in self.overruled else "", layer=layer)
        else:
            return {}
        fused = [node for node in (*group.folded, group.clamp if group.tail in self.outputs else None) if node]
        note = f"into {site.name}"
        return {head: site, **{node: self._site(node, "fused", note, fused_into=site.id) for node in fused}}

    def _recurrent_sites(self, node: Node, ids: Iterator[int]) -> list[Site]:
        qconfig = self._qconfig(node)
        assert qconfig is not None and node.recurrence is not None
        static, spec = qconfig.scheme == "static", qconfig.weights
        if static or qconfig.scheme == "dynamic":
            spec = spec.capped(target_named(self.target).weight_peak)
        status: Any = "int8" if static else qconfig.scheme
        site = self._site(node, status, inputs=self._inputs(node) if static else ())
        return plan_recurrence(site, node.recurrence, qconfig, spec, self._add, ids)

    def _plain_site(self, node: Node) -> Site:
        if self.flow.keeps_range(node) and self._arriving_grid(node.inputs[0]) is not None:
            return self._site(node, "keeps_range")
        return self._site(node, "float", self.placement.why_float(node))

    def _lenient_modules(self, quantized: list[Node]) -> tuple[str, ...]:
        """The modules in which an op that no example reached may run in float.

        They are those that the mapping leaves in float, and traced ones with no weight and nothing quantized.
        """
        busy = {name for node in quantized for name in lineage(node.module)}
        busy |= {name for path, module in self.modules.items() if own_parameters(module) for name in lineage(path)}
        idle = {call.module for call in self.graph.calls.values()} - busy
        return tuple(name for name in self.modules if name in idle or not self.rules.for_module(name).qconfig)


def _site_names(nodes: list[Node]) -> dict[Node, str]:
    """`module:op`, numbered from the second use of the name on."""
    counts: Counter[str] = Counter()
    names = {}
    for node in nodes:
        name = f"{node.module}:{node.name}" if node.module else node.name
        names[node] = f"{name}#{counts[name]}" if counts[name] else name
        counts[name] += 1
    return names
