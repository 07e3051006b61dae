"""The user's own recordings, as log-mel features of any length."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from qat.support.errors import ConfigError, DataError
from qat.tasks.data import FolderData
from qat.tasks.libraries import optional_library
from qat.tasks.readers.folders import ByClass, Listing
from qat.tasks.readers.layout import split_folders
from qat.tasks.readers.names import folded, nfc
from qat.tasks.readers.sounds import SOUND_FORMATS, read_sound

_CLASS_THEN_ANYTHING = re.compile(r"^([^\W_]+)[\W_]")
_WINDOW_SECONDS = 0.025
_HOP_SECONDS = 0.010
#: Features span this many decibels below a recording's loudest bin.
_DYNAMIC_RANGE = 60.0
#: The power of silence, in decibels.
_SILENCE = -200.0
#: The features of the first recordings stay in memory, up to this many bytes.
_CACHE_BYTES = 1 << 30


class _Recordings(Dataset[tuple[Tensor, int]]):
    def __init__(self, samples: list[tuple[Path, int]], sample_rate: int, mel_bands: int, max_seconds: float) -> None:
        self.samples = samples
        self.sample_rate = sample_rate
        self.max_seconds = max_seconds
        self.window = round(_WINDOW_SECONDS * sample_rate)
        self.hop = round(_HOP_SECONDS * sample_rate)
        filters = optional_library("librosa", "audio").filters.mel(sr=sample_rate, n_fft=self.window, n_mels=mel_bands)
        self.filters = torch.from_numpy(filters)
        self.cache: dict[int, Tensor] = {}
        self.cached_bytes = 0

    def __len__(self) -> int:
        return len(self.samples)

    def _features(self, path: Path) -> Tensor:
        """(frames, bands), from -1 for silence to 1 for the loudest bin, whatever the recording's volume."""
        window = torch.hann_window(self.window)
        waveform = torch.from_numpy(read_sound(path, self.sample_rate, self.max_seconds))
        spectrum = torch.stft(waveform, self.window, self.hop, window=window, pad_mode="constant", return_complex=True)
        decibels = 10 * (self.filters @ spectrum.abs().square()).log10()
        loudest = decibels.max().clamp(min=_SILENCE + _DYNAMIC_RANGE)
        return (1 + 2 * (decibels - loudest) / _DYNAMIC_RANGE).clamp(min=-1).T.contiguous()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        if index in self.cache:
            return self.cache[index], label
        features = self._features(path)
        if self.cached_bytes < _CACHE_BYTES:
            self.cache[index] = features
            self.cached_bytes += features.nbytes
        return features, label


def _padded(samples: Sequence[tuple[Tensor, int]]) -> tuple[Tensor, Tensor, Tensor]:
    features, labels = zip(*samples, strict=True)
    lengths = torch.tensor([len(each) for each in features])
    return pad_sequence(list(features), batch_first=True), lengths, torch.tensor(labels)


def _pattern(key: str, pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(nfc(pattern), re.IGNORECASE)
    except re.error as error:
        raise ConfigError(f"data.{key}={pattern!r} is not a regular expression: {error}.") from None


class AudioFolder(FolderData):
    """Recordings that lie in class folders, as images do, or side by side with their class in their name.

    Args:
        root: Holds train/ and val/, the class folders, or the recordings.
        sample_rate: What all recordings are resampled to, in hertz.
        mel_bands: Features per frame.
        max_seconds: Longer recordings are cut to this.
        label_pattern: A regular expression whose first group finds the class in a file's name. Unless it is set,
            names are CLASS_ANYTHING.
        val_pattern: A regular expression. Files whose names match it are the validation set.
        val_share: The share to hold out without that or a validation folder. It is 0.1 unless set.
        batch_size: Recordings per batch, on each device.
        num_workers: Processes that load batches.
    """

    collate = staticmethod(_padded)

    def __init__(
        self,
        root: str,
        sample_rate: int = 16000,
        mel_bands: int = 40,
        max_seconds: float = 30.0,
        label_pattern: str | None = None,
        val_pattern: str | None = None,
        val_share: float | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers, val_share)
        if sample_rate < 1000 or not 1 <= mel_bands <= sample_rate * _WINDOW_SECONDS / 2:
            raise ConfigError("data.sample_rate must be 1000 or more, and data.mel_bands from 1 to an eightieth of it.")
        if not _HOP_SECONDS <= max_seconds < float("inf"):
            raise ConfigError(f"data.max_seconds={max_seconds} is not allowed. Use {_HOP_SECONDS} or a larger number.")
        self.root = Path(root).expanduser()
        self.sample_rate = sample_rate
        self.in_channels = mel_bands
        self.max_seconds = max_seconds
        self.label_pattern = _pattern("label_pattern", label_pattern)
        self.val_pattern = _pattern("val_pattern", val_pattern)
        if self.label_pattern is not None and not self.label_pattern.groups:
            raise ConfigError(f"data.label_pattern={label_pattern!r} needs a group in brackets, around the class.")

    def _stem(self, path: Path) -> str:
        return path.stem if self.first_release else nfc(path.stem)

    def _has_class_folders(self, folder: Path, files: list[Path]) -> bool:
        parents = {path.parent for path in files}
        # A single folder is just a container, unless it is the last that is left of a stored run's classes.
        stored = {nfc(name) for name in self.stored_classes}
        return len(parents) > 1 or any(each != folder and nfc(each.name) in stored for each in parents)

    def _by_class(self, listing: Listing, folder: Path, files: list[Path], in_class_folders: bool) -> ByClass:
        if not files:
            listing.report_left_out()
            raise DataError(
                f"{folder} holds no audio files ({', '.join(SOUND_FORMATS.common)}). Point data.root at them."
            )
        if in_class_folders:
            self.refuse_unused("label_pattern", self.label_pattern, f"the folders in {folder} are the classes")
            if loose := [path for path in files if path.parent == folder]:
                raise DataError(f"{loose[0]} lies beside class folders, so its class is not clear. Move it into one.")
            return listing.by_class_folder(folder)
        found: ByClass = {}
        for path in files:
            match = (self.label_pattern or _CLASS_THEN_ANYTHING).search(self._stem(path))
            if match is None or not match[1]:
                raise DataError(
                    f"The name of {path} shows no class. Name the files CLASS_ANYTHING.wav, put them into class "
                    "folders, or set data.label_pattern."
                )
            found.setdefault(match[1].casefold() if self.first_release else folded(match[1]), []).append(path)
        return dict(sorted(found.items()))

    def _apart(self, files: ByClass, pattern: re.Pattern[str]) -> tuple[ByClass, ByClass]:
        train: ByClass = {name: [] for name in files}
        val: ByClass = {name: [] for name in files}
        for name, paths in files.items():
            for path in paths:
                (val if pattern.search(self._stem(path)) else train)[name].append(path)
        if not any(val.values()) or not any(train.values()):
            raise DataError(f"data.val_pattern={pattern.pattern!r} must match some file names, and not all.")
        return train, val

    def load(self) -> None:
        train_folder, val_folder = split_folders(self.root, "recordings", flat=True, first_release=self.first_release)
        listing = Listing(SOUND_FORMATS, self.first_release)
        paths = listing.files_under(train_folder)
        in_class_folders = self._has_class_folders(train_folder, paths)
        files = self._by_class(listing, train_folder, paths, in_class_folders)
        held = None
        if val_folder is not None:
            self.refuse_unused("val_share", self.val_share, f"{val_folder} is the validation set")
            self.refuse_unused("val_pattern", self.val_pattern, f"{val_folder} is the validation set")
            held = self._by_class(listing, val_folder, listing.files_under(val_folder), in_class_folders)
        elif self.val_pattern is not None:
            self.refuse_unused("val_share", self.val_share, "data.val_pattern picks the validation set")
            files, held = self._apart(files, self.val_pattern)
        listing.report_left_out()
        train, val = self.label_files(train_folder, files, held)
        self.train_set = _Recordings(train, self.sample_rate, self.in_channels, self.max_seconds)
        self.val_set = _Recordings(val, self.sample_rate, self.in_channels, self.max_seconds)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "channels": "their mean",
            "sample_rate": self.sample_rate,
            "max_seconds": self.max_seconds,
            "power_spectrum": {
                "hann_window": round(_WINDOW_SECONDS * self.sample_rate),
                "hop": round(_HOP_SECONDS * self.sample_rate),
                "center": "zeros",
            },
            "librosa_mel_bands": self.in_channels,
            "features": f"max(1 + (dB - the recording's highest dB) / {_DYNAMIC_RANGE / 2:g}, -1)",
            "silent_recording": "-1 everywhere",
        }
