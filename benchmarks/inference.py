"""Our file in each runtime, beside float and that runtime's own quantizer, and beside torch.ao's fastest int8."""

import argparse
import contextlib
import copy
import functools
import json
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import gettempdir

import peers
import pretrained
import runtime_files
import torch
from pretrained import Entry
from timing import interleaved_seconds, machine
from torch import Tensor, nn

import qat
from qat.config.runtimes import RUNTIMES
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.write import write_candidate
from qat.support.examples import Example

KINDS = ("float", "theirs", "ours")


def torch_ao(entry: Entry) -> dict[str, Callable[[Tensor], Tensor]]:
    """Each flow that works on the model, frozen."""
    runs, x = {}, entry.calibration
    has_convolutions = any(isinstance(module, nn.BatchNorm2d) for module in entry.model.modules())
    for convert in (peers.fx_calibrated, *[peers.ao_dynamic] * (not has_convolutions)):
        with contextlib.suppress(Exception):
            converted = convert(entry.model, x.split(8))
            runs[convert.__name__] = torch.jit.freeze(torch.jit.trace(converted, x[:1], check_trace=False).eval())
    return runs


def write_files(name: str, entry: Entry, runtime: str, folder: Path) -> None:
    """Those that are there stay. Ours is written without its check, which would triple the time: it is scored here."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / f"ours{RUNTIMES[runtime].suffix}").exists():
        model, x = copy.deepcopy(entry.model), entry.calibration
        qat.calibrate(qat.prepare(model, None, x[:1], runtime=runtime), x.split(8)).eval()
        write_candidate(model, simulation_of(model), Example((x[:1],), {}), path, only_batch=True)
    if not any(folder.glob("float.*")):
        try:
            runtime_files.RUNTIMES[runtime][0](entry.model, entry.calibration, folder, name in pretrained.TRANSFORMERS)
        except Exception as error:
            print(f"{runtime}'s own tools fail on {name}: {error!r:.300}", file=sys.stderr)


def files_in(folder: Path) -> dict[str, Path]:
    kinds = {"float": "float", "static": "theirs", "dynamic": "theirs", "ours": "ours"}
    return {kinds[path.stem]: path for path in folder.iterdir() if path.stem in kinds and path.suffix != ".bin"}


def score_of(entry: Entry, path: Path, runtime: str) -> float | None:
    if entry.score is None:
        return None
    if not (kept := path.with_name(f"{path.name}.json")).exists():
        on = runtime_files.RUNTIMES[runtime][1](path, entry.scored[:1])
        kept.write_text(
            json.dumps(entry.score(torch.cat([torch.tensor(on(x)()).float() for x in entry.scored.split(1)])))
        )
    return json.loads(kept.read_text())


def milliseconds(entry: Entry, files: dict[tuple[str, str], Path], flows: dict, batch: int) -> dict[tuple, float]:
    x = entry.scored[:batch]
    steps = {(runtime, kind): runtime_files.RUNTIMES[runtime][1](path, x)(x) for (runtime, kind), path in files.items()}
    # torch's kernels get whichever memory format they prefer.
    for layout in [torch.contiguous_format, torch.channels_last][: 1 + (x.dim() == 4)]:
        for flow, run in flows.items():
            steps["torch.ao", flow, layout] = functools.partial(run, x.contiguous(memory_format=layout))
    seconds = interleaved_seconds(steps, 9, 1, repeats=8) if batch == 1 else interleaved_seconds(steps, 2, 1)
    return {key: 1000 * each for key, each in seconds.items()}


def rows(name: str, entry: Entry, files: dict[tuple[str, str], Path], options: argparse.Namespace) -> dict[int, float]:
    """Prints the model's rows, and returns its lead over torch.ao at each batch size."""
    flows, leads = torch_ao(entry), {}
    for batch in (1, *options.batches):
        timed = {key: path for key, path in files.items() if batch == 1 or key[1] == "ours"}
        ms = milliseconds(entry, timed, flows, batch)
        fastest = min((key for key in ms if key[0] == "torch.ao"), key=ms.__getitem__)
        scores = {}
        if batch == 1 and entry.score:
            scores = {key: score_of(entry, path, key[0]) for key, path in files.items()}
            scores[fastest] = entry.score(torch.cat([flows[fastest[1]](x) for x in entry.scored.split(1)]))
        keys = [fastest, *((runtime, kind) for runtime in options.runtimes for kind in KINDS)]
        cells = [f"{ms[k]:.3g}" + (f" ({scores[k]:.1f})" if k in scores else "") if k in ms else "" for k in keys]
        ours, floats = ([each for key, each in ms.items() if key[1] == kind] for kind in ("ours", "float"))
        leads[batch] = ms[fastest] / min(ours)
        gain = f"{min(floats) / min(ours):.2f}x" if floats else ""
        print(f"| {name} | {batch} | {' | '.join(cells)} | {leads[batch]:.2f}x | {gain} |", flush=True)
    return leads


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*pretrained.IMAGE_MODELS, *pretrained.TEXT_MODELS])
    parser.add_argument("--runtimes", nargs="+", default=list(runtime_files.RUNTIMES), choices=runtime_files.RUNTIMES)
    parser.add_argument("--batches", type=int, nargs="*", default=[32], help="besides 1")
    parser.add_argument("--images", type=Path, help="a folder of ImageNet photos, each named CLASS_INDEX.jpg")
    parser.add_argument("--sentences", type=Path, help="SST-2's dev.tsv: text, tab, label")
    parser.add_argument("--files", type=Path, default=Path(gettempdir(), "qat-inference"), help="keeps the files")
    parser.add_argument("--only", choices=["write", "time"], help="write the files, or time those that are there")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    columns = ["model", "batch", "torch.ao", *(f"{runtime}: {kind}" for runtime in options.runtimes for kind in KINDS)]
    print(f"{machine()}; ms, and in brackets the score\n")
    print(f"| {' | '.join(columns)} | lead over torch.ao | over float |\n|{' --- |' * (len(columns) + 2)}")
    leads = []
    for name in options.models:
        entry = pretrained.load(name, options.images, options.sentences)
        folders = {
            each: options.files / ("pretrained" if entry.score else "random") / name / each for each in options.runtimes
        }
        for runtime, folder in folders.items() if options.only != "time" else ():
            write_files(name, entry, runtime, folder)
        found = {runtime: files_in(folder) for runtime, folder in folders.items() if folder.is_dir()}
        files = {(runtime, kind): path for runtime, each in found.items() for kind, path in each.items()}
        if options.only == "write":
            print(name, {key: score_of(entry, path, key[0]) for key, path in files.items()}, flush=True)
        else:
            leads.append(rows(name, entry, files, options))
    for batch in leads[0] if leads else ():
        print(
            f"\nGeometric mean of the lead at batch {batch}: {statistics.geometric_mean(x[batch] for x in leads):.2f}x"
        )


if __name__ == "__main__":
    main()
