"""A GPU's kernels against the CPU's uncompiled ops, bit for bit."""

import math
from unittest import mock

import torch

from qat.numerics.fast import compiled

INF = math.inf
GRIDS = {"plain": [0.013, -100, 155, -INF, INF, -INF, INF]}


def assert_same_bits(function, device, *tensors):
    with mock.patch.object(compiled.Kernel, "compiler_works", False):
        expected = function(*tensors)
    got = function(*(each.to(device) for each in tensors))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def with_ties(shape, scale):
    """Half of the values lie between two levels, where an inexact division rounds the other way."""
    x = torch.randn(shape) * 3
    return torch.where(torch.rand(shape) < 0.5, ((x / scale).round() + 0.5) * scale, x)
