"""Refuses a plan that the files of a runtime for phones cannot hold, before anything is trained."""

from qat.engine.planning.plan import Plan
from qat.engine.tracing.graph import Graph
from qat.support.errors import ConfigError


def require_supported(graph: Graph, plan: Plan, runtime: str) -> None:
    def refuse(what: str, remedy: str) -> None:
        raise ConfigError(f"runtime={runtime!r} cannot hold {what}. {remedy}, or use runtime='onnxruntime'.")

    for node in graph.nodes.values():
        if node.role == "recurrent" and node.in_eval:
            refuse(f"the recurrent layer {node.module or node.name!r}", "Prepare only the modules around it")
    for quantizer in plan.quantizers:
        if quantizer.spec.wide:
            refuse(f"{quantizer.name!r}, which has more than 8 bits", "Give it 8 bits, or leave that layer in float")
    for site in plan.sites:
        if site.weighted and site.weighted.kind == "product" and site.status in ("weight_only", "float16"):
            refuse(f"{site.name!r} with the scheme {site.status}", "Make it dynamic, which is as small and faster")
