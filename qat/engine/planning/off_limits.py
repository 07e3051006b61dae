"""What quantization keeps out of: fixed filters, and the values that post-processing reads."""

from qat.engine.tracing.graph import Graph, Node, reach

_LOGARITHMS = {"log", "log2", "log10", "amplitude_to_DB"}
#: Rounding an input of these to zero, or a hair below, gives an infinity or a NaN.
_SINGULAR = {*_LOGARITHMS, "sqrt", "rsqrt", "reciprocal", "rdiv", "rtruediv", "logit"}
#: Rounding makes ties, which change what these select.
_RANKING = {"topk", "sort", "argsort", "argmax", "argmin", "kthvalue", "eq", "ne", "nms", "batched_nms"}
_ELEMENTWISE = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "neg",
    "abs",
    "pow",
    "square",
    "cat",
    "stack",
    "where",
    "masked_fill",
}
_MONOTONIC = {"sigmoid", "softmax", "log_softmax", "exp", "tanh", "clamp", "clip", "clamp_min", "max", "amax"}
#: From a spectrum to its logarithm.
_FRONT_END = {*_ELEMENTWISE, "sqrt", "sum", "norm", "clamp", "clip", "clamp_min", "maximum"}


def _name(node: Node) -> str:
    """An op that was seen below Python has its overload after a dot."""
    return node.name.partition(".")[0].strip("_")


def _is_layer(node: Node) -> bool:
    return bool(node.weight or node.recurrence)


def _moves(node: Node) -> bool:
    return node.role in ("keeps_range", "clamp", "batch_norm")


def fixed_filters(graph: Graph) -> set[Node]:
    """The layers that nothing trains, such as an STFT, a mel filter bank or a blur.

    They cannot adapt to rounding, and their inputs often span many orders of magnitude. A frozen parameter may be a
    pretrained layer instead. It is a filter if it only averages, or if it has no bias and feeds a logarithm.
    """
    layers = {node: node.weight for node in graph.nodes.values() if node.weight is not None}

    def could_be_filter(node: Node) -> bool:
        weight = layers.get(node)
        return weight is not None and (weight.is_nonnegative or (weight.is_frozen and not weight.has_bias))

    def onward(node: Node) -> list[Node]:
        passes = _name(node) in _FRONT_END | _LOGARITHMS or node.role == "keeps_range" or could_be_filter(node)
        return graph.sources(node) if passes and node.in_eval else []

    logarithms = (node for node in graph.nodes.values() if _name(node) in _LOGARITHMS)
    found = {node for node in reach(logarithms, onward) if could_be_filter(node) and node.kind != "lookup"}
    for node, weight in layers.items():
        averages = weight.is_frozen and weight.is_nonnegative and not weight.has_bias and node.kind != "lookup"
        if averages or not weight.is_learned:
            found.add(node)
    return found


class _Upstream:
    """Walks from an op towards the inputs, as far as the network proper."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, [node for node in graph.nodes.values() if node.in_eval]
        self.from_data = set(reach((n for n in self.nodes if n.name == "input" and n.call is None), graph.users))

    def is_network(self, node: Node) -> bool:
        """Layers, residual sums and average pooling, in which rounding errors even out."""
        is_residual = node.name == "add" and sum(source in self.from_data for source in self.graph.sources(node)) > 1
        return _is_layer(node) or is_residual or "avg_pool" in node.name or node.name == "mean"

    def through(self, names: set[str], start: list[Node]) -> list[Node]:
        def onward(node: Node) -> list[Node]:
            passes = (_moves(node) or _name(node) in names) and not self.is_network(node)
            return self.graph.sources(node) if passes else []

        return reach(start, onward)

    def read_by(self, names: set[str]) -> list[Node]:
        return [source for node in self.nodes if _name(node) in names for source in self.graph.sources(node)]


def near_singularities(graph: Graph) -> list[Node]:
    """The nodes whose values reach a logarithm, a root or a divisor with no layer in between."""
    upstream = _Upstream(graph)
    divisors = [graph.nodes[divisor] for node in upstream.nodes for divisor in node.divisors]
    return upstream.through(_ELEMENTWISE, [*upstream.read_by(_SINGULAR), *divisors])


def post_processed(graph: Graph) -> set[Node]:
    """The nodes whose values must not be rounded, as no layer stands between them and post-processing."""
    nodes = (upstream := _Upstream(graph)).nodes
    feeding_layers = set(
        reach((source for node in nodes if _is_layer(node) for source in graph.sources(node)), graph.sources)
    )
    last = reach((n for n in nodes if n.is_output), lambda n: [] if upstream.is_network(n) else graph.sources(n))
    return {
        *(node for node in last if node not in feeding_layers),
        *upstream.through(_ELEMENTWISE | _MONOTONIC, upstream.read_by(_RANKING)),
        *near_singularities(graph),
        *(node for node in nodes if node.is_read_unseen),
    }
