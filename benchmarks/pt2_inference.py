"""A `.pt2` file in Inductor, beside torch.ao's fastest int8, at batch 1."""

import functools
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import pretrained
import torch
from inference import torch_ao
from timing import interleaved_seconds, machine

import qat


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    print(f"{machine()}; ms\n\n| model | torch.ao | Inductor |\n| --- | --- | --- |")
    for name, scheme in (("ResNet-18", "static"), ("DistilBERT", "dynamic")):
        entry = pretrained.load(name, None, None)
        runs, x = torch_ao(entry), entry.calibration[:1]
        model = qat.prepare(entry.model, getattr(qat.QConfig, scheme)(), x, runtime="inductor")
        with TemporaryDirectory() as folder:
            qat.export(
                qat.calibrate(model, [entry.calibration[:4]]), path := Path(folder, "m.pt2"), x, runtimes="torch"
            )
            runs["ours"] = qat.load(path)
        seconds = interleaved_seconds({key: functools.partial(run, x) for key, run in runs.items()}, 3, 1, repeats=15)
        ours = seconds.pop("ours")
        print(f"| {name}, {scheme} | {1000 * min(seconds.values()):.3g} | {1000 * ours:.3g} |", flush=True)


if __name__ == "__main__":
    main()
