"""Reads what the real W&B client wrote offline."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def _records(content):
    """The file is a LevelDB log: chunks of (checksum, length, kind, data) that never cross a block's end."""
    position, pieces = HEADER, b""
    while position + HEADER <= len(content):
        if (left := -position % BLOCK) and left < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pieces += content[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pieces)
            pieces = b""


def records(run_folder):
    files = sorted(Path(run_folder).glob("wandb/offline-run-*/*.wandb"))
    return [record for file in files for record in _records(file.read_bytes())]


def history(run_folder):
    rows = (record.history.item for record in records(run_folder) if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]
