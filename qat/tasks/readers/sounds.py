"""Decodes a recording into one channel at a given rate."""

from pathlib import Path

import numpy

from qat.support.errors import DataError, first_line
from qat.tasks.libraries import optional_library
from qat.tasks.readers.folders import Formats

SOUND_FORMATS = Formats(
    noun="recordings",
    common=(".wav", ".wave", ".flac", ".ogg", ".mp3", ".aif", ".aiff"),
    rare=(".opus", ".oga", ".aifc", ".au", ".snd", ".caf", ".w64", ".rf64", ".sph"),
    unreadable=(".m4a", ".aac", ".mp4", ".wma", ".amr", ".3gp", ".webm", ".mka", ".ac3", ".ape", ".wv", ".pcm", ".raw"),
    convert_to="WAV or FLAC",
)


def read_sound(path: Path, sample_rate: int, max_seconds: float) -> numpy.ndarray:
    """The mean of the channels, cut to `max_seconds`."""
    soundfile, soxr = (optional_library(name, "audio") for name in ("soundfile", "soxr"))
    try:
        with soundfile.SoundFile(path) as file:
            channels = file.read(round(max_seconds * file.samplerate), "float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise DataError(f"{path} is not readable audio ({first_line(error)}). Remove or replace it.") from error
    if not len(channels) or not numpy.isfinite(channels).all():
        raise DataError(f"{path} is empty, or holds samples that are not numbers. Remove or replace it.")
    mono = channels.mean(axis=1)
    # Silence is often stored with an offset, or with dither in its last bit. Neither is a sound to amplify.
    if numpy.ptp(mono) <= (2 / 32768 if file.subtype == "PCM_16" else 0):
        mono = numpy.zeros_like(mono)
    return soxr.resample(mono, file.samplerate, sample_rate)
