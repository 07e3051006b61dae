"""The export's report."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qat.exporting.interface.signature import Record
from qat.support.errors import printable
from qat.support.files import replacing
from qat.support.tables import size_in_words, table, table_of_metrics

FORMAT_VERSION = 1
SIZE = "size (kB)"
VARIANTS = ("original", "float", "simulated", "int8")
_LONGEST_CONDITION = 100
_OF_AN_ENCODER = ("file", "sha256", "steps", "agreement", "size_bytes", "latency_ms", "ops", "inputs", "conditions")


class Report(Record):
    """The result of an export's check, as in `report.json`: a dict whose items are also attributes.

    Printing it gives the table that the commands end with.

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
        rows.append((SIZE, None, self.size_bytes["float"] / 1000, None, self.size_bytes["int8"] / 1000))
        timed = self.latencies().items()
        return rows + [(f"ms in {name}", None, latency["float"], None, latency["int8"]) for name, latency in timed]

    def latencies(self) -> dict[str, dict[str, float]]:
        """The float and int8 latency in ms, for each runtime that was timed."""
        return {name: checked["latency_ms"] for name, checked in self.runtimes.items() if "latency_ms" in checked}

    def add_encoder(self, encoder: "Report") -> None:
        """Makes this decoder's report that of both files. The latencies stay the decoder's."""
        self["encoder"] = {key: encoder[key] for key in _OF_AN_ENCODER}
        self.failures.extend(f"in {encoder.file}, {failure}" for failure in encoder.failures)
        self.notes.extend(f"{encoder.file}: {note}" for note in encoder.notes if note.startswith("Do not run"))
        self["passed"] = not self.failures
        self["size_bytes"] = {kind: size + encoder.size_bytes[kind] for kind, size in self.size_bytes.items()}

    def __str__(self) -> str:
        return "\n".join((*self._tables(), *map(printable, self._sentences())))

    def _tables(self) -> Iterator[str]:
        sizes = ("size", None, size_in_words(self.size_bytes["float"]), None, size_in_words(self.size_bytes["int8"]))
        rows = [sizes if row[0] == SIZE else row for row in self.comparison()]
        if encoder := self.get("encoder"):
            rows.append(
                ("ms in the encoder", None, encoder["latency_ms"]["float"], None, encoder["latency_ms"]["int8"])
            )
        if self.metrics["original"] in ({}, self.metrics["float"]):
            yield table(VARIANTS[1:], ((what, *figures) for what, _, *figures in rows))
        else:
            yield table(VARIANTS, rows)
            yield "original: before quantization. float: the final weights with fake quantization off."
        if on_all := (self.validation or {}).get("metrics"):
            yield f"On all {self.validation['samples']:,} validation samples:"
            yield table_of_metrics(on_all)

    def _sentences(self) -> Iterator[str]:
        agreement, steps = self.agreement, self.steps
        top1 = "" if agreement["top1"] is None else f", same top class on {agreement['top1']:.1%}"
        error, limit = agreement["relative_error"], agreement["tolerance"]
        agreeing = f"{steps['checked'] - len(steps['failing'])} of {steps['checked']} steps agree"
        yield f"Against the simulation: {agreeing}; relative error {error:.2g} (limit {limit:.2g}){top1}"
        if generated := self.get("generation"):
            same = f"{generated['same_as_simulated']} of {generated['tokens']}"
            yield f"Generating: {same} tokens are the simulation's. The latencies are for one token."
        if share := self.float_share:
            weights, arithmetic = share["weights"], share["arithmetic"]
            yield f"Left in float: {weights:.1%} of the weights, and {arithmetic:.1%} of the arithmetic"
        conditions = [each["condition"] for each in self.conditions if each["from"] or not generated]
        readable = [condition for condition in conditions if len(condition) <= _LONGEST_CONDITION]
        yield from (f"Only for inputs where {condition}" for condition in readable)
        if hidden := len(conditions) - len(readable):
            yield f"Conditions on the inputs that are too long to show: {hidden}. The report's `conditions` has them."
        for kind in ("int8", "float"):
            yield f"In {kind}: {', '.join(f'{n} {op}' for op, n in self.ops[kind].items()) or 'nothing'}"
        if self.get("epoch") is not None:
            yield f"From epoch {self.epoch}, in {self.checkpoint}"
        if len(self.runtimes) > 1:
            yield f"Fastest runtime: {self.fastest_runtime}"
        yield from (f"Note: {note}" for note in self.notes)
