"""What passes from one layer to the next, where a pipeline may be cut."""

from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn

from tests.differential.traits.registry import WIDTH, Apply, Layer, bucket, linear, trait

Pair = namedtuple("Pair", "hidden gate")


@dataclass
class Output:
    hidden: torch.Tensor
    gate: torch.Tensor


def between(pack, unpack):
    """Two layers, of which the first gives `pack(its input, its result)` and the second starts with `unpack`."""
    return [
        Apply(lambda x, layer: pack(x, layer(x)), Layer()),
        Apply(lambda packed, layer: layer(unpack(packed)), Layer()),
    ]


@trait("layers")
def complex_activation():
    return between(lambda x, y: torch.fft.rfft(y).conj(), torch.fft.irfft)


@trait("layers", refusal="sparse")
def sparse_activation():
    return between(lambda x, y: y.to_sparse(), lambda packed: packed.to_dense())


@trait("layers")
def nested_containers():
    return between(
        lambda x, y: {"pair": Pair(y, x.sigmoid()), "more": [None, "text", (x > 0, bucket(x, 3))]},
        lambda packed: packed["pair"].hidden * packed["pair"].gate + packed["more"][2][0],
    )


@trait("layers", refusal="Output|dataclass")
def dataclass_activation():
    return between(lambda x, y: Output(y, x.sigmoid()), lambda packed: packed.hidden * packed.gate)


@trait("layers", refusal="Python")
def python_values():
    return between(
        lambda x, y: (y, bucket(x, 5).tolist()), lambda packed: packed[0] + torch.tensor(packed[1])[:, None, None] / 4
    )


@trait("layers", refusal="Python")
def mode_passed_as_a_flag():
    sender = Apply(lambda x: (x, sender.training))
    return [sender, Apply(lambda packed, layer: layer(packed[0]) * (1 if packed[1] else 0.5), Layer())]


@trait("layers", refusal="shape")
def shape_from_values():
    return between(lambda x, y: (x, y > 0, y[y > 0]), lambda packed: packed[0].masked_scatter(packed[1], packed[2]))


@trait("layers", refusal="shape|structure|None")
def tensor_or_none():
    """As a mask is None where no row needs one."""

    def pack(x, y):
        rare = bucket(x, 4) == 0
        return y, rare if rare.any() else None

    return between(pack, lambda packed: packed[0] if packed[1] is None else packed[0] + packed[1][:, None, None])


@trait("layers")
def same_tensor_twice():
    return between(lambda x, y: (y, y, x), lambda packed: packed[0] * packed[1].sigmoid() + packed[2])


@trait("layers")
def strided_views():
    return between(
        lambda x, y: (y.permute(2, 0, 1), y[..., :1].expand(-1, -1, WIDTH)),
        lambda packed: packed[0].permute(1, 2, 0) + packed[1] / 2,
    )


@trait("layers")
def unused_output():
    return [
        Apply(lambda x, main, pooler: (main(x), pooler(x)), Layer(), linear()),
        Apply(lambda packed, layer: layer(packed[0]), Layer()),
    ]


@trait("layers")
def skip_connection():
    first, last = between(lambda x, y: (y, x), lambda packed: packed[0] - packed[1] / 2)
    return [first, Apply(lambda packed, layer: (layer(packed[0]), packed[1]), Layer()), last]


@trait("layers")
def parameter_passed_on():
    return [
        Apply(lambda x, layer: (layer(x), layer.linear.bias, layer.linear.weight.square().mean()), Layer()),
        Apply(lambda packed: packed[0] * packed[1].cos() + packed[2]),
    ]


@trait("layers")
def only_integers_passed():
    return [Apply(lambda x: (x.detach().abs() * 3).long().sum(-1) % 5), nn.Embedding(5, WIDTH)]


@trait("layers")
def input_changed_in_place():
    return [linear(), nn.LeakyReLU(0.5, inplace=True), Layer()]


@trait("layers", refusal="its input in place")
def blocks_that_begin_in_place():
    blocks = [nn.Sequential(nn.LeakyReLU(0.5, inplace=True), linear()) for _ in range(2)]
    return Apply(lambda x, first, second: x + second(first(2 * x)), *blocks)


@trait("layers", refusal="structure|eval")
def more_outputs_in_training():
    sender = Apply(lambda x, layer: (layer(x), x) if sender.training else layer(x), Layer())
    return [sender, Apply(lambda packed: packed[0] - packed[1] / 2 if isinstance(packed, tuple) else packed)]
