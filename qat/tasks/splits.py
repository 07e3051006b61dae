"""Decides which samples are held out for validation, when the user gives no validation set."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import torch

from qat.support.errors import DataError
from qat.tasks.readers.names import nfc


def held_out(labels: list[int], share: float) -> tuple[list[int], list[int]]:
    """Indices for training and validation, with each class in proportion.

    One more sample changes the whole split, so this is for fixed data sets, and for runs that began with it.

    Args:
        labels: Each sample's class index.
        share: The share of samples to hold out.
    """
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist()
    order.sort(key=labels.__getitem__)
    count = max(round(len(order) * share), 1)
    chosen = {order[(2 * i + 1) * len(order) // (2 * count)] for i in range(count)}
    return [i for i in range(len(labels)) if i not in chosen], sorted(chosen)


def fingerprint(identity: str) -> str:
    """A hash of 16 hex digits that is the same on every machine.

    Args:
        identity: What tells a sample from others, such as its path or its text.
    """
    return hashlib.sha256(nfc(identity).encode(errors="surrogatepass")).hexdigest()[:16]


def is_held_out(sample: str, share: float, pinned: dict[str, bool]) -> bool:
    """Whether a sample is for validation. No other sample has a say in that.

    Args:
        sample: The sample's fingerprint.
        share: The chance of being held out.
        pinned: The run's exceptions, from `pins_for`.
    """
    return pinned.get(sample, int(sample, 16) < share * 16 ** len(sample))


def pins_for(samples: Sequence[str], labels: Sequence[int], share: float) -> dict[str, bool]:
    """The few exceptions that give every class a training sample, and the validation set at least one sample.

    Args:
        samples: Each sample's fingerprint. Equal texts have equal ones.
        labels: Each sample's class index.
        share: The chance of being held out.

    Returns:
        Whether it is held out, for each fingerprint that does not follow its hash.
    """
    by_class: dict[int, set[str]] = defaultdict(set)
    for sample, label in zip(samples, labels, strict=True):
        by_class[label].add(sample)
    pinned: dict[str, bool] = {}
    for members in by_class.values():
        if all(is_held_out(sample, share, pinned) for sample in members):
            pinned[max(members)] = False
    if any(is_held_out(sample, share, pinned) for sample in samples):
        return pinned
    alone = {sample for members in by_class.values() if len(members) == 1 for sample in members}
    if not (spare := set(samples) - alone):
        raise DataError(
            "No class has two different samples, so none can be held out. Add samples, or give a validation set."
        )
    return pinned | {min(spare): True}
