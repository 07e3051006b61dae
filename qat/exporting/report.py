"""The export's report."""

import json
from pathlib import Path
from typing import Any

from qat.exporting.interface.signature import Record
from qat.support.files import replacing

FORMAT_VERSION = 1
VARIANTS = ("original", "float", "simulated", "int8")


class Report(Record):
    """The result of an export's check, as in `report.json`: a dict whose items are also attributes.

    The main items are below, and docs/export.md lists them all.

    Args:
        passed: Whether the file met every limit in the first runtime.
        failures: What failed, in words.
        notes: Remarks, such as why int8 is slower than float.
        metrics: The task metrics by name, for each of `original`, `float`, `simulated` and `int8`. The first is the
            model before quantization, and the second the final weights with fake quantization off.
        steps: The comparison of each step of the file with the simulation's.
        agreement: How closely the file's outputs follow the simulation's, such as its `relative_error`.
        size_bytes: The size of the `float` and the `int8` file.
        latency_ms: The median latency of the `float` and the `int8` file.

    Example:
        >>> report = qat.export(model, "model.onnx", (x,))
        >>> speedup = report.latency_ms["float"] / report.latency_ms["int8"]
        >>> report.save(Path("report.json"))
    """

    def save(self, path: str | Path) -> None:
        """Writes the report as JSON."""
        # JSON has no infinity or NaN, so they become null.
        plain = json.loads(json.dumps(self), parse_constant=lambda _: None)
        with replacing(Path(path)) as scratch:
            scratch.write_text(json.dumps(plain, indent=2) + "\n")

    def comparison(self) -> list[tuple[Any, ...]]:
        """Rows of (what, original, float, simulated, int8), with None where a figure does not apply."""
        rows = [(name, *(self.metrics.get(v, {}).get(name) for v in VARIANTS)) for name in self.metrics["int8"]]
        rows.append(("size (kB)", None, self.size_bytes["float"] / 1000, None, self.size_bytes["int8"] / 1000))
        timed = self.latencies().items()
        return rows + [(f"ms in {name}", None, latency["float"], None, latency["int8"]) for name, latency in timed]

    def latencies(self) -> dict[str, dict[str, float]]:
        """The float and int8 latency in ms, for each runtime that was timed."""
        return {name: checked["latency_ms"] for name, checked in self.runtimes.items() if "latency_ms" in checked}
