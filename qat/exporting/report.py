"""The export's report."""

import json
from pathlib import Path
from typing import Any

from qat.exporting.interface.signature import Record
from qat.support.files import replacing

FORMAT_VERSION = 1
VARIANTS = ("float", "simulated", "int8")


class Report(Record):
    """Plain data, as in `report.json`."""

    def save(self, path: Path) -> None:
        # JSON has no infinity or NaN, so they become null.
        plain = json.loads(json.dumps(self), parse_constant=lambda _: None)
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(plain, indent=2) + "\n")

    def comparison(self) -> list[tuple[Any, ...]]:
        """Rows of (what, float, simulated, int8), with None where a figure does not apply."""
        rows = [(name, *(self.metrics[v].get(name) for v in VARIANTS)) for name in self.metrics["int8"]]
        rows.append(("size (kB)", self.size_bytes["float"] / 1000, None, self.size_bytes["int8"] / 1000))
        timed = self.latencies().items()
        return rows + [(f"ms in {name}", latency["float"], None, latency["int8"]) for name, latency in timed]

    def latencies(self) -> dict[str, dict[str, float]]:
        return {name: checked["latency_ms"] for name, checked in self.runtimes.items() if "latency_ms" in checked}
