"""Unlabelled samples, from files or from Python, as calls of the model."""

import math
import os
import random
import warnings
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy
import torch
from PIL import Image
from torch import Tensor, nn

from qat.exporting.interface.signature import parameters_of
from qat.pretrained.preprocessing import Kind, Preprocessing, by_function, own_preprocessing
from qat.support.errors import ConfigError, DataError, first_line
from qat.support.examples import Example, as_example, batch_size
from qat.support.pytree import map_tensors, tensors_in
from qat.tasks.readers.folders import Formats, Listing
from qat.tasks.readers.images import IMAGE_FORMATS, as_rgb, read_image
from qat.tasks.readers.sounds import SOUND_FORMATS, read_sound
from qat.tasks.readers.tables import read_columns, read_text, text_files
from qat.tuning.calibration.calibrate import examples_in

_FORMATS: dict[Kind, Formats] = {"images": IMAGE_FORMATS, "sounds": SOUND_FORMATS}
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_LONGEST_SOUND, _BATCH_SIZE = 30.0, 16
#: By kind: how many samples calibrate. A recording is thousands of frames, and a sentence a few dozen tokens.
_CALIBRATED = {"images": 64, "texts": 128, "sounds": 16, None: 256}
#: Images that come one to a batch are large.
_LARGE_IMAGES = 16
#: This share of the samples is held out, up to `Reading.held_out`.
_HELD_OUT = 0.2


@dataclass(frozen=True)
class Reading:
    """The settings for samples. None leaves one to the model and the data."""

    batch_size: int | None = None
    calibration_samples: int | None = None
    preprocess: Callable[[Any], Any] | None = None
    text_column: str | int | None = None
    max_length: int | None = None
    encoding: str | None = None
    #: The most to hold out, as a share of what calibrates by default.
    held_out: float = 0.5

    def __post_init__(self) -> None:
        for name in ("batch_size", "calibration_samples", "max_length"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= 1):
                raise ConfigError(f"{name}={value!r} is not allowed. Use a whole number from 1 up.")

    def refuse(self, reason: str, *names: str) -> None:
        for name in (name for name in names if getattr(self, name) is not None):
            raise ConfigError(f"{name} has no effect here: {reason}. Leave it out.")


class Calls(Sequence[Example]):
    """Batches that are made when they are asked for, so that a large folder is never in memory."""

    def __init__(self, items: Sequence[Any], size: int, make: Callable[[Any], Example]) -> None:
        self.items, self.size, self.make = items, size, make

    def __len__(self) -> int:
        return math.ceil(len(self.items) / self.size)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return self.make(self.items[chosen * self.size : (chosen + 1) * self.size])


@dataclass
class Samples:
    #: All that is not held out, and the first of those.
    training: Sequence[Example]
    calibration: Sequence[Example]
    held_out: list[Example]
    #: A call on one sample, if the model takes that.
    one: Example
    #: For the report.
    entries: dict[str, Any]


def _split(items: Sequence[Any], make: Callable[[Any], Example], size: int, usual: int, reading: Reading) -> Samples:
    """In a fixed random order, since folders and files are often sorted by class."""
    if len(items) < 2:
        raise DataError(
            f"There {'is one sample' if items else 'are no samples'}. Give at least two, and better {usual}."
        )
    items, size = random.Random(0).sample(items, len(items)), reading.batch_size or size
    held = max(round(min(_HELD_OUT * len(items), reading.held_out * usual)), 1)
    calibrated = list(items[held:][: reading.calibration_samples or usual])
    if isinstance(items[0], str):
        calibrated.sort(key=len, reverse=True)  # Texts of like length need little padding, which would count as data.
    entries = {"samples": {"given": len(items), "calibrated_on": len(calibrated), "held_out": held}}
    training, calibration, held_out = (Calls(each, size, make) for each in (items[held:], calibrated, items[:held]))
    return Samples(training, calibration, list(held_out), make(items[-1:]), entries)


def _texts(path: Path, reading: Reading) -> list[str]:
    encoding = reading.encoding or "utf-8-sig"
    if path.suffix.lower() in _TABLES:
        try:
            rows = read_columns(
                path, ["text" if reading.text_column is None else reading.text_column], encoding, "encoding"
            )
        except DataError as error:
            raise DataError(f"{error} The column is set with text_column=.") from None
        return [text for _, (text,) in rows if text]
    reading.refuse(f"{path.name} is no table, and has a text on each line", "text_column")
    lines = (line.strip() for file in text_files(path) for line in read_text(file, encoding, "encoding").splitlines())
    return [line for line in lines if line]


def _files(folder: Path, kind: Kind | None) -> tuple[Kind, list[Path]]:
    kinds: Any = [kind] if kind else list(_FORMATS)
    for each in kinds:
        listing = Listing(_FORMATS[each], first_release=False)
        if (files := listing.files_under(folder)) or kind:
            listing.report_left_out()
        if files:
            return each, files
    raise DataError(
        f"{folder} holds no {' or '.join(kinds)}, which the model takes. Point samples at a folder of them."
    )


def _kind_of(path: Path) -> Kind | None:
    return next((kind for kind, each in _FORMATS.items() if path.suffix.lower() in (*each.common, *each.rare)), None)


def _holds_media(folder: Path) -> bool:
    return any(map(_kind_of, folder.rglob("*")))


def _from_raw(source: Path | list[Any], model: nn.Module, reading: Reading, fixed_sizes: bool) -> Samples:
    steps: Preprocessing
    if reading.preprocess is None:
        steps = own_preprocessing(model, reading.max_length, fixed_sizes)
    else:
        steps = by_function(reading.preprocess)
    kind, items = steps.kind, source
    if isinstance(source, Path) and (
        kind == "texts" or (kind is None and not (source.is_dir() and _holds_media(source)))
    ):
        kind, items = "texts", _texts(source, reading)
    elif isinstance(source, Path):
        if not source.is_dir():
            raise DataError(f"The model takes {kind}, and {source} is no folder. Point samples at a folder of them.")
        kind, items = _files(source, kind)
    elif kind is None and isinstance(source[0], str | Path):
        kind = _kind_of(Path(source[0]))
    if steps.kind != "texts":
        reading.refuse("the model's own tokenizer is not used", "max_length")
    if kind != "texts" or not isinstance(source, Path):
        reading.refuse("no text file is read", "text_column", "encoding")

    def read(item: Any) -> Any:
        if isinstance(item, Image.Image):
            return as_rgb(item)
        if kind in ("texts", None) or not isinstance(item, str | Path):
            return item
        return read_image(Path(item)) if kind == "images" else read_sound(Path(item), steps.sample_rate, _LONGEST_SOUND)

    usual = _LARGE_IMAGES if kind == "images" and steps.batch_size == 1 else _CALIBRATED[kind]
    assert not isinstance(items, Path)
    samples = _split(items, lambda some: steps.call_on(list(map(read, some))), steps.batch_size, usual, reading)
    samples.entries["preprocessing"] = steps.description
    return samples


def _arrays(path: Path, model: nn.Module) -> Example:
    """Arrays that are named like the model's parameters go to those. Others go by position."""
    try:
        loaded = numpy.load(path, allow_pickle=False)
        arrays = dict(loaded) if isinstance(loaded, Mapping) else {"arr_0": loaded}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} holds no arrays of numbers ({first_line(error)}). Save it with numpy.savez."
        ) from error
    parameters = [name for name in parameters_of(model.forward) if name != "labels"]
    if named := {name: x for name, x in tensors.items() if name in parameters}:
        if others := sorted(tensors.keys() - named.keys() - {"labels", "label", "y"}):
            warnings.warn(f"{path}: {others} are left out, as the model takes only {parameters}.", stacklevel=1)
        return Example((), named)
    if len(tensors) > 1 and not all(name.startswith("arr_") for name in tensors):
        raise DataError(f"{path} holds {list(tensors)}, and the model takes {parameters}. Name its inputs like those.")
    return Example(tuple(tensors.values()), {})


def _from_rows(whole: Example, reading: Reading) -> Samples:
    counts = {len(x) if x.dim() else 0 for x in tensors_in(whole)}
    if len(counts) != 1:
        raise DataError(f"The inputs have {sorted(counts)} rows. Give each a row for each sample.")
    usual = _CALIBRATED["images" if any(x.dim() > 3 for x in tensors_in(whole)) else None]
    return _split(range(counts.pop()), lambda rows: map_tensors(lambda x: x[rows], whole), _BATCH_SIZE, usual, reading)


def _from_batches(batches: Iterable[Any], model: nn.Module, reading: Reading, most: int) -> Samples:
    """`most` is how many batches training can use. A stream may have no end, so only its start is read."""
    if isinstance(batches, Sequence):
        batches = random.Random(0).sample(batches, len(batches))
    calls: list[Example] = []
    wanted, count = reading.calibration_samples or _CALIBRATED[None], 0
    for call in examples_in(batches, model, "quantize"):
        calls.append(map_tensors(Tensor.cpu, call))
        count += batch_size(call)
        if count >= wanted * (1 + reading.held_out) and len(calls) > most * (1 + _HELD_OUT) + 1:
            break
    if len(calls) == 1:
        return _from_rows(calls[0], reading)
    reading.refuse("the samples come in batches", "batch_size")
    share = len(calls) / count
    in_batches = Reading(calibration_samples=math.ceil(wanted * share), held_out=reading.held_out)
    samples = _split(calls, lambda some: some[0], 1, math.ceil(_CALIBRATED[None] * share), in_batches)
    parts = (calls, samples.calibration, samples.held_out)
    samples.entries["samples"] = dict(
        zip(samples.entries["samples"], (sum(map(batch_size, p)) for p in parts), strict=True)
    )
    return samples


def _as_torchs(array: Tensor) -> Tensor:
    """numpy's default is float64."""
    return array.float() if array.dtype == torch.float64 else array


def _are_single_rows(source: list[Any]) -> bool:
    """A linear layer takes a vector too, so it would not show that these are no batches."""
    are_vectors = all(isinstance(x, Tensor) and x.dim() == 1 and x.is_floating_point() for x in source)
    return are_vectors and len({x.shape for x in source}) == 1


def _is_one_call(source: Any, model: nn.Module) -> bool:
    """A tuple of tensors is a call's arguments, as everywhere, unless it can only be what `x.split(n)` gives."""
    if type(source) is not tuple or not all(isinstance(each, Tensor) for each in source):
        return False
    return len(source) <= len(parameters_of(model.forward)) or len({each.shape[1:] for each in source}) > 1


def read_samples(source: Any, model: nn.Module, reading: Reading, fixed_sizes: bool, most_batches: int) -> Samples:
    if isinstance(source, str | os.PathLike):
        if not (source := Path(source).expanduser()).exists():
            raise DataError(f"There are no samples at {source}.")
        if source.suffix.lower() in (".pt", ".pth", ".safetensors", ".parquet", ".xlsx"):
            raise DataError(f"{source.suffix} files are not read. Save tensors as .npz, and texts as .csv or .txt.")
        if source.suffix.lower() in (".npz", ".npy"):
            source = map_tensors(_as_torchs, _arrays(source, model))
    elif isinstance(source, numpy.ndarray):
        source = _as_torchs(torch.from_numpy(source))
    if type(source) is list and reading.preprocess is None and _are_single_rows(source):
        source = torch.stack(source)
    first = next(iter(source), None) if type(source) in (list, tuple) else None
    if isinstance(source, Path) or (first is not None and (reading.preprocess is not None or not tensors_in(first))):
        samples = _from_raw(source, model, reading, fixed_sizes)
    else:
        reading.refuse(
            "the samples are the model's inputs already", "preprocess", "text_column", "max_length", "encoding"
        )
        if isinstance(source, Tensor | Mapping | Example) or _is_one_call(source, model):
            samples = _from_rows(as_example(source), reading)
        else:
            samples = _from_batches(source, model, reading, most_batches)
    return samples
