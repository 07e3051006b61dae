"""The user's own recordings, as log-mel features of any length."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from qat.errors import ConfigError, DataError, first_line
from qat.tasks import folders
from qat.tasks.data import SplitData
from qat.tasks.models import optional_library

_SUFFIXES = {".wav", ".wave", ".flac", ".ogg", ".mp3", ".aif", ".aiff"}
_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.010
#: Features span this many decibels below a recording's loudest bin.
_DYNAMIC_RANGE = 60.0
#: The features of the first recordings stay in memory, up to this many bytes.
_CACHE_BYTES = 1 << 30


class _Recordings(Dataset[tuple[Tensor, int]]):
    def __init__(self, samples: folders.Samples, sample_rate: int, mel_bands: int, max_seconds: float) -> None:
        self.samples, self.sample_rate, self.max_seconds = samples, sample_rate, max_seconds
        self.window, self.hop = round(_WINDOW_SECONDS * sample_rate), round(_HOP_SECONDS * sample_rate)
        filters = optional_library("librosa", "audio").filters.mel(sr=sample_rate, n_fft=self.window, n_mels=mel_bands)
        self.filters = torch.from_numpy(filters)
        self.cache: dict[int, Tensor] = {}
        self.cached_bytes = 0

    def __len__(self) -> int:
        return len(self.samples)

    def _waveform(self, path: Path) -> Tensor:
        import soundfile
        import soxr

        try:
            with soundfile.SoundFile(path) as file:
                channels = file.read(round(self.max_seconds * file.samplerate), "float32", always_2d=True)
        except soundfile.SoundFileError as error:
            raise DataError(f"{path} is not readable audio ({first_line(error)}). Remove or replace it.") from error
        if not len(channels) or not numpy.isfinite(channels).all():
            raise DataError(f"{path} is empty, or holds samples that are not numbers. Remove or replace it.")
        return torch.from_numpy(soxr.resample(channels.mean(axis=1), file.samplerate, self.sample_rate))

    def _features(self, path: Path) -> Tensor:
        """(frames, bands), from -1 for silence to 1 for the loudest bin, whatever the recording's volume."""
        window = torch.hann_window(self.window)
        spectrum = torch.stft(
            self._waveform(path), self.window, self.hop, window=window, pad_mode="constant", return_complex=True
        )
        decibels = 10 * (self.filters @ spectrum.abs().square()).clamp(min=1e-20).log10()
        return (1 + 2 * (decibels - decibels.max()) / _DYNAMIC_RANGE).clamp(min=-1).T.contiguous()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        if index in self.cache:
            return self.cache[index], label
        features = self._features(path)
        if self.cached_bytes < _CACHE_BYTES:
            self.cache[index], self.cached_bytes = features, self.cached_bytes + features.nbytes
        return features, label


def _pattern(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise ConfigError(f"data.{key}={pattern!r} is not a regular expression: {error}.") from None


class AudioFolder(SplitData):
    """Recordings lie in class folders, as images do, or side by side with their class in their name.

    `label_pattern` finds the class in a file's name, as its first group. Names that match `val_pattern` are the
    validation set. Without that or a val/ folder, `val_share` is held out.
    """

    def __init__(
        self,
        root: str,
        sample_rate: int = 16000,
        mel_bands: int = 40,
        max_seconds: float = 30.0,
        label_pattern: str = r"^([^\W_]+)[\W_]",
        val_pattern: str | None = None,
        val_share: float = 0.1,
        batch_size: int = 32,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        if sample_rate < 1000 or not 1 <= mel_bands <= sample_rate * _WINDOW_SECONDS / 2 or max_seconds <= 0:
            raise ConfigError(
                "data.sample_rate must be 1000 or more, data.mel_bands from 1 to an eightieth of that, and "
                "data.max_seconds positive."
            )
        self.root, self.val_share = Path(root).expanduser(), val_share
        self.sample_rate, self.in_channels, self.max_seconds = sample_rate, mel_bands, max_seconds
        self.label_pattern = _pattern("label_pattern", label_pattern)
        self.val_pattern = None if val_pattern is None else _pattern("val_pattern", val_pattern)
        if not self.label_pattern.groups:
            raise ConfigError(f"data.label_pattern={label_pattern!r} needs a group in brackets, around the class.")

    def _by_class(self, folder: Path, in_class_folders: bool) -> folders.ByClass:
        files = folders.files_under(folder, _SUFFIXES)
        if not files:
            raise DataError(f"{folder} holds no audio files ({', '.join(sorted(_SUFFIXES))}). Point data.root at them.")
        if in_class_folders:
            if loose := [path for path in files if path.parent == folder]:
                raise DataError(f"{loose[0]} lies beside class folders, so its class is not clear. Move it into one.")
            return folders.by_class_folder(folder, _SUFFIXES, "recordings")
        found: folders.ByClass = {}
        for path in files:
            if (match := self.label_pattern.search(path.stem)) is None:
                raise DataError(
                    f"The name of {path} shows no class. Name the files CLASS_ANYTHING.wav, put them into class "
                    "folders, or set data.label_pattern."
                )
            found.setdefault(match[1].casefold(), []).append(path)
        return dict(sorted(found.items()))

    def _apart(self, files: folders.ByClass, pattern: re.Pattern[str]) -> tuple[folders.ByClass, folders.ByClass]:
        train, val = (
            {name: [p for p in paths if bool(pattern.search(p.stem)) == held] for name, paths in files.items()}
            for held in (False, True)
        )
        if not any(val.values()) or not any(train.values()):
            raise DataError(f"data.val_pattern={pattern.pattern!r} must match some file names, and not all.")
        return train, val

    def load(self) -> None:
        train_folder, val_folder = folders.split_folders(self.root, "recordings")
        if train_folder is not None and val_folder is None and len(folders.subfolders(self.root)) > 1:
            train_folder = None  # A class of sounds of trains.
        train_folder = train_folder or self.root
        nested = len({path.parent for path in folders.files_under(train_folder, _SUFFIXES)}) > 1
        files, held = self._by_class(train_folder, nested), val_folder and self._by_class(val_folder, nested)
        if self.val_pattern is not None and not held:
            files, held = self._apart(files, self.val_pattern)
        self.classes, *splits = folders.labelled(files, held or None, self.val_share, self.root)
        settings = self.sample_rate, self.in_channels, self.max_seconds
        self.train_set, self.val_set = (_Recordings(samples, *settings) for samples in splits)

    def collate(self, samples: Sequence[tuple[Tensor, int]]) -> tuple[Tensor, Tensor, Tensor]:
        features, labels = zip(*samples, strict=True)
        lengths = torch.tensor([len(each) for each in features])
        return pad_sequence(list(features), batch_first=True), lengths, torch.tensor(labels)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "channels": "their mean",
            "sample_rate": self.sample_rate,
            "max_seconds": self.max_seconds,
            "power_spectrum": {"hann_window": self.train_set.window, "hop": self.train_set.hop, "center": "zeros"},
            "librosa_mel_bands": self.in_channels,
            "features": f"max(1 + (dB - the recording's highest dB) / {_DYNAMIC_RANGE / 2:g}, -1)",
        }
