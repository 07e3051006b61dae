"""Random small networks from the op table, with aliases, in-place ops and shared modules."""

import random

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS = 6


def _assign(x, y):
    x[:, :2] = y[:, 2:4]
    return x


def _scale_a_view(x):
    x[:, 1::2].mul_(0.5)
    return x


def _add_in_place(x, y):
    x += y
    return x


def _attend(x, y):
    tokens, others = (each.flatten(2).mT for each in (x, y))
    return F.scaled_dot_product_attention(tokens, others, others).mT.reshape(x.shape)


#: Each takes and returns (batch, CHANNELS, height, width), and its result has the first argument's shape.
UNARY = {
    **{
        f.__name__: f
        for f in (F.relu, F.relu6, F.silu, F.gelu, F.elu, F.hardswish, F.leaky_relu, F.hardsigmoid, F.mish)
    },
    **{f.__name__: f for f in (torch.sigmoid, torch.tanh, torch.clone, torch.abs, torch.neg)},
    "alias": lambda x: x.view_as(x),
    "same": lambda x: x.contiguous(),
    "hardtanh": lambda x: F.hardtanh(x, -0.5, 2.0),
    "softmax": lambda x: x.softmax(1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(1, 3),
    "shuffle": lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    "swap halves": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "max pool": lambda x: F.max_pool2d(x, 3, 1, 1),
    "average pool": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "down and up": lambda x: F.interpolate(F.avg_pool2d(x, 2, ceil_mode=True), x.shape[2:]),
    "max and up": lambda x: F.interpolate(F.max_pool2d(x, 2, ceil_mode=True), x.shape[2:], mode="bilinear"),
    "pad and crop": lambda x: F.pad(x, (1, 0, 0, 1))[:, :, 1:, :-1],
    "reflect": lambda x: F.pad(x, (1, 1, 0, 0), "reflect")[..., 2:],
    "pad with ones": lambda x: F.pad(x, (1, 0), value=1.0)[..., :-1],
    "scalar": lambda x: 0.5 * x + 0.25,
    "dropout": lambda x: F.dropout(x, 0.5, False),
    "gate": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "centre": lambda x: x - F.adaptive_avg_pool2d(x, 1),
    "odd width": lambda x: x.flip(2) if x.shape[3] % 2 else x,
}
BINARY = {
    "add": torch.add,
    "add twice": lambda x, y: torch.add(x, y, alpha=2),
    "sub": torch.sub,
    "mul": lambda x, y: x * y.sigmoid(),
    "maximum": torch.maximum,
    "cat": lambda x, y: torch.cat((x[:, :2], y[:, 2:]), 1),
    "interleave": lambda x, y: torch.cat((x, y), 1)[:, ::2],
    "attend": _attend,
}
#: These change their first argument, and so all its aliases.
IN_PLACE = {
    "relu_": lambda x, y: x.relu_(),
    "relu6_": lambda x, y: F.relu6(x, inplace=True),
    "silu_": lambda x, y: F.silu(x, inplace=True),
    "sigmoid_": lambda x, y: x.sigmoid_(),
    "+=": lambda x, y: _add_in_place(x, y.clone()),
    "mul_": lambda x, y: x.mul_(y.tanh()),
    "assign": lambda x, y: _assign(x, y.clone()),
    "view.mul_": lambda x, y: _scale_a_view(x),
    "view.relu_": lambda x, y: (x[:, :3].relu_(), x)[1],
}


class OverChannels(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.movedim(1, -1)).movedim(-1, 1)


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(CHANNELS, CHANNELS) / 2)

    def forward(self, x):
        return torch.einsum("bchw,cd->bdhw", x, self.matrix)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.randn(CHANNELS, 1, 1)), nn.Parameter(torch.randn(CHANNELS, 1, 1) / 3)

    def forward(self, x):
        return x * self.gain + self.shift


def _batch_norm():
    norm = nn.BatchNorm2d(CHANNELS)
    for tensor, low in ((norm.weight, -1.5), (norm.bias, -1), (norm.running_mean, -1), (norm.running_var, 0.3)):
        nn.init.uniform_(tensor, low, 1.5)
    return norm


def _conv(size=3, **options):
    return nn.Conv2d(CHANNELS, CHANNELS, size, padding=size // 2, **options)


LAYERS = {
    "conv": _conv,
    "pointwise": lambda: _conv(1, bias=False),
    "depthwise": lambda: _conv(groups=CHANNELS),
    "grouped": lambda: _conv(groups=2, padding_mode="replicate"),
    "block": lambda: nn.Sequential(_conv(), _batch_norm(), nn.ReLU(inplace=True)),
    "block6": lambda: nn.Sequential(_conv(1), _batch_norm(), nn.ReLU6()),
    "transposed": lambda: nn.ConvTranspose2d(CHANNELS, CHANNELS, 3, padding=1),
    "linear": lambda: OverChannels(nn.Linear(CHANNELS, CHANNELS)),
    "einsum": Mixing,
}
MODULES = {
    "batch norm": _batch_norm,
    "scale": Scale,
    "group norm": lambda: nn.GroupNorm(2, CHANNELS),
    "layer norm": lambda: OverChannels(nn.LayerNorm(CHANNELS)),
    "relu module": lambda: nn.ReLU(inplace=True),
}


class RandomGraph(nn.Module):
    """The same seed gives the same network. `program` lists its steps, for a failure's message."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        draw, self.program, self.parts = random.Random(seed), [], nn.ModuleList()
        count = draw.randint(4, 12)
        for index in range(count):
            table = (
                LAYERS
                if index in (0, count // 2)
                else draw.choice([LAYERS, LAYERS, MODULES, UNARY, UNARY, BINARY, IN_PLACE])
            )
            name, part = draw.choice(list(table)), None
            if table is LAYERS or table is MODULES:
                earlier = [(each, part) for each, part, _, _ in self.program if part is not None]
                name, part = draw.choice(earlier) if earlier and draw.random() < 0.2 else (name, len(self.parts))
                self.parts += [table[name]()] if part == len(self.parts) else []
            first = index if draw.random() < 0.75 else draw.randint(0, index)
            self.program.append((name, part, first, draw.randint(0, index)))
        self.outputs = sorted({count, draw.randint(count // 2, count)})
        self.head = nn.Linear(CHANNELS, 8) if draw.random() < 0.5 else None

    def forward(self, x):
        values = [x.clone()]
        for name, part, first, second in self.program:
            x, y = values[first], values[second]
            if part is not None:
                values.append(self.parts[part](x))
            else:
                values.append(UNARY[name](x) if name in UNARY else {**BINARY, **IN_PLACE}[name](x, y))
        outputs = [values[index] for index in self.outputs]
        return outputs if self.head is None else [*outputs[:-1], self.head(outputs[-1].mean((2, 3)))]
