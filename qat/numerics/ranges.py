"""The observers: all of a model's ranges in one tensor, which is updated once per optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from qat.config.qconfig import Activations, Weights
from qat.numerics.grid import MIN_SCALE, PASS_THROUGH_SCALE, affine_grid, symmetric_scale
from qat.support.distributed import many_ranks

#: The columns of `Ranges.state`. The low end is negated, so that one maximum merges both ends.
#: SEEN is 1 once the range is set. Weight averaging blends it along with the range, so dividing by it undoes the pull
#: towards zero from the steps before that.
#: SKIPPED counts the updates that met an inf or a NaN.
#: CUT_LOW and CUT_HIGH are the fractions of a batch's extremes that calibration found best to clip.
#: OUTGROWN is above 0 once a learned range has been left far behind by its tensor, as in a layer that starts at zero.
#: Learning only multiplies a range and could never catch up, so from then on that range is observed.
NEGATED_LOW, HIGH, SEEN, SKIPPED, CUT_LOW, CUT_HIGH, OUTGROWN = range(7)
FAR_BEHIND = 8.0
#: The logarithm of each end of a learned range changes by at most this much in one optimizer step.
LARGEST_MOVE = 0.1
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Observed:
    """A tensor whose range is kept: an activation in one row, or a weight in a row per channel."""

    spec: Activations | Weights
    rows: int = 1
    clamp: tuple[float, float] = UNBOUNDED
    #: An observed range is cut to these bounds.
    useful: tuple[float, float] = UNBOUNDED


def _settings(entry: Observed) -> list[float]:
    """One row of `Ranges.settings`.

    Its 11 columns are the momentum, four flags (min-max, fixed, learned, symmetric), and the two ends each of the
    integer range, the fused ReLU and the useful range.
    """
    spec = entry.spec
    fixed = isinstance(spec, Activations) and spec.fixed_range is not None
    symmetric = isinstance(spec, Weights) or spec.symmetric
    kinds = (spec.observer == "min_max", fixed, spec.observer == "learned", symmetric)
    return [spec.momentum, *kinds, *spec.integer_range, *entry.clamp, *entry.useful]


class Ranges:
    """The range of every observed tensor. Activations come first in `entries`, so their index is also their row.

    A forward pass quantizes with the current ranges and `collect`s its extremes, and `commit` applies those after the
    optimizer step. So ranges lag by one step, all ranks agree, and recomputing a forward pass changes nothing.
    """

    def __init__(self, entries: Sequence[Observed]) -> None:
        self.sizes = [entry.rows for entry in entries]
        self.starts = [0, *torch.tensor(self.sizes, dtype=torch.long).cumsum(0).tolist()]
        self.activations = sum(isinstance(entry.spec, Activations) for entry in entries)
        settings = torch.tensor([_settings(entry) for entry in entries], dtype=torch.float32).reshape(-1, 11)
        self.settings = settings.repeat_interleave(torch.tensor(self.sizes, dtype=torch.long), dim=0)
        self.state = torch.zeros(self.starts[-1], 7, dtype=torch.float32)
        #: Since the last commit: -min, max, and 1 if a batch held an inf or a NaN. -inf means no data.
        self.pending = torch.full((self.starts[-1], 3), -math.inf, dtype=torch.float32)
        self.has_collected = False
        for row, entry in enumerate(entries):
            if isinstance(entry.spec, Activations) and entry.spec.fixed_range is not None:
                low, high = entry.spec.fixed_range
                self.state[row, :SKIPPED] = torch.tensor([-low, high, 1.0])

    def to(self, device: torch.device) -> None:
        self.settings, self.state = self.settings.to(device), self.state.to(device)
        self.pending = self.pending.to(device)

    def rows(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def bounds(self, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """(low, high, whether they were ever set)."""
        state = self.state[rows]
        seen = state[:, SEEN] > 0
        share = torch.where(seen, state[:, SEEN], 1.0)
        return -state[:, NEGATED_LOW] / share, state[:, HIGH] / share, seen

    def peaks(self) -> Tensor:
        """The absmax of every row, or -1 where none was ever set."""
        low, high, seen = self.bounds(slice(None))
        return torch.where(seen, torch.maximum(-low, high), -1.0)

    def grids(self) -> tuple[Tensor, Tensor]:
        """The activations' grids, as (activations, 7), and their scales, as (activations,).

        A range that has seen no data gets a grid that passes values through, and an infinite scale in the second
        result.
        """
        rows = slice(self.activations)
        low, high, seen = self.bounds(rows)
        symmetric, qmin, qmax, *bounds = self.settings[rows, 4:].unbind(1)
        scale, lowest, highest = affine_grid(low, high, qmax - qmin)
        centred = symmetric_scale(torch.maximum(-low, high), qmax - qmin, MIN_SCALE)
        scale = torch.where(symmetric > 0, centred, scale)
        columns = (
            torch.where(seen, scale, PASS_THROUGH_SCALE),
            torch.where(seen, torch.where(symmetric > 0, qmin, lowest), -math.inf),
            torch.where(seen, torch.where(symmetric > 0, qmax, highest), math.inf),
        )
        return torch.stack((*columns, *bounds), dim=1), torch.where(seen, scale, math.inf)

    def collect(self, found: dict[int, Tensor]) -> None:
        """Adds one forward pass's (-min, max) per entry to what the next `commit` applies."""
        nothing = self.pending.new_full((2 * max(self.sizes),), -math.inf)
        pieces = [found[i] if i in found else nothing[: 2 * size] for i, size in enumerate(self.sizes)]
        batch = torch.cat(pieces).view(-1, 2)
        broken = ~(batch < math.inf).all(dim=1, keepdim=True)
        batch = torch.cat((torch.where(broken, -math.inf, batch), broken.float()), dim=1)
        self.pending.copy_(torch.maximum(self.pending, batch))
        self.has_collected = True

    @torch.no_grad()
    def commit(self, *, widen: bool = False, restart: bool = False, moves: Tensor | None = None) -> None:
        """Updates the ranges from what all ranks collected. It takes one all-reduce, and never waits for the device.

        Args:
            widen: Treats every moving average as a min-max observer, so that its range can only grow.
            restart: Drops the old ranges first.
            moves: (rows, 2): the changes in the logarithms of each range's ends. A learned range follows only these.
        """
        if many_ranks():
            # The state is reduced too, so ranks that somehow differ are equal again after one step.
            message = torch.cat((self.pending, self.state), dim=1)
            dist.all_reduce(message, op=dist.ReduceOp.MAX)
            pending, state = message.split((3, 7), dim=1)
        else:
            pending, state = self.pending, self.state
        batch, broken = pending.split((2, 1), dim=1)
        momentum, min_max, fixed, learned, symmetric = self.settings[:, :5].split(1, dim=1)
        old, seen, skipped, cut, outgrown = state.split((2, 1, 1, 2, 1), dim=1)
        usable = batch.isfinite().all(dim=1, keepdim=True) & (fixed == 0)
        cut, outgrown = (torch.zeros_like(each) if restart else each for each in (cut, outgrown))
        batch = batch * (1 - cut)
        known = old / torch.where(seen > 0, seen, 1.0)
        averaged = known + momentum * (batch - known)
        moved = torch.where((min_max > 0) | widen, torch.maximum(known, batch), averaged)
        if moves is not None:
            moves = torch.where(symmetric > 0, moves.sum(1, keepdim=True), moves).nan_to_num(0)
            behind = batch.amax(1, keepdim=True) > FAR_BEHIND * known.amax(1, keepdim=True)
            outgrown = torch.where(behind & usable & (seen > 0) & (learned > 0) & (not restart), 1.0, outgrown)
            followed = torch.where(
                outgrown > 0, torch.maximum(moved, batch), known * moves.clamp(-LARGEST_MOVE, LARGEST_MOVE).exp()
            )
            moved = torch.where(learned > 0, followed, moved)
        moved = torch.where((seen == 0) | restart, batch, moved)
        # With equalization, the range's end does the clamping of a fused ReLU6, so it must stay within that bound.
        moved = torch.minimum(moved, self.settings[:, 7:9].abs())
        columns = (torch.where(usable, moved, old), torch.where(usable, 1.0, seen), skipped + (broken > 0))
        self.state.copy_(torch.cat((*columns, cut, outgrown), dim=1))
        self.discard()

    def clip(self, index: int, ends: Tensor, typical: Tensor) -> None:
        """Narrows a range that is already set to `ends`, which is (-low, high).

        `typical` is the (-min, max) of an average batch. From now on, the observer clips the same fraction off each
        batch's extremes as `ends` clips off those.
        """
        state = self.state[self.rows(index)]
        state[:, :SEEN] = torch.minimum(state[:, :SEEN], ends)
        state[:, CUT_LOW:OUTGROWN] = torch.where(typical > 0, 1 - ends / typical, 0).clamp(0, 1)

    def set_peaks(self, index: int, peaks: Tensor) -> None:
        """Gives a weight's rows these absmax values."""
        state = self.state[self.rows(index)]
        state[:, :SEEN], state[:, SEEN] = peaks[:, None], 1.0

    def none_seen(self) -> bool:
        """Whether no range has seen data. Fixed ranges do not count."""
        observed = self.settings[:, 2] == 0
        return not bool(self.state[observed, SEEN].any())

    def assume_unit_range(self) -> list[bool]:
        """Sets the activation ranges that were never seen to [-1, 1], and returns which those were."""
        state = self.state[: self.activations]
        unseen = state[:, SEEN] == 0
        state[unseen, :SKIPPED] = 1.0
        return unseen.tolist()

    def discard(self) -> None:
        """Drops what was collected since the last commit."""
        self.pending.fill_(-math.inf)
        self.has_collected = False
