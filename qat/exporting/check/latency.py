"""Measures a file's latency, and explains it when int8 is slower than float."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from qat.engine.planning.plan import Plan
from qat.exporting.interface.loaded_model import OpCounts

_FLOAT_PRODUCTS = ("conv", "gemm", "matmul", "fullyconnected", "linear", "addmm", "lstm", "gru", "rnn")
#: Below this many channels, int8 kernels do not fill their vector registers.
_NARROW = 32
#: In each of the rounds, a function runs for this long or this often.
_ROUNDS, _SECONDS, _RUNS = 3, 0.05, 200


def median_ms(runs: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Times the functions in turns, so that a busy moment hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            run()
            end = time.perf_counter() + _SECONDS
            for _ in range(_RUNS):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
    return {name: 1000 * statistics.median(samples) for name, samples in times.items()}


def why_slower(plan: Plan, kernels: OpCounts, latency_ms: dict[str, float]) -> str:
    layers = [site.layer for site in plan.sites if site.layer]
    narrow = sum(layer.shape[0] < _NARROW for layer in layers)
    in_float = {op: n for op, n in kernels["float"].items() if any(word in op.lower() for word in _FLOAT_PRODUCTS)}
    conversions = sum(kernels["conversions"].values())
    mostly_narrow = narrow * 2 >= len(layers)
    recurrent = any(site.sweeps for site in plan.sites)
    tiny = latency_ms["float"] < 0.5
    causes = {
        f"{narrow} of {len(layers)} layers have under {_NARROW} channels, too few to fill int8 kernels": mostly_narrow,
        f"these products run in float: {in_float}": bool(in_float),
        "a small recurrent layer spends its steps on the gates and not on the products": recurrent,
        f"float ops between the int8 ones need {conversions} conversions": conversions > 4,
        "the model is so small that converting its inputs and outputs costs more than int8 saves": tiny,
    }
    named = [cause for cause, holds in causes.items() if holds]
    fallback = "its layers are bound by memory or overhead, or this CPU lacks int8 dot-product instructions"
    return (
        f"int8 is slower than float here ({latency_ms['int8']:.3g} ms against {latency_ms['float']:.3g} ms): "
        f"{'; '.join(named) or fallback}."
    )
