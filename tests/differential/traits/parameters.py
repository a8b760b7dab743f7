"""How parameters are shaped and used, and which of them get a gradient."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.differential.traits.registry import WIDTH, Apply, Layer, bucket, linear, trait


@trait("layers")
def frozen_layer():
    return Layer().requires_grad_(False)


@trait("layers")
def frozen_weight_trained_bias():
    layer = Layer()
    layer.linear.weight.requires_grad_(False)
    return layer


@trait("model")
def frozen_first_layer(model):
    model.first.requires_grad_(False)


@trait("layers")
def unused_layer():
    return Apply(lambda x, used, unused: used(x), Layer(), linear())


@trait("layers")
def stopped_gradient():
    return [Apply(torch.Tensor.detach), Layer()]


@trait("layers")
def zero_gradient():
    return Apply(lambda x, layer: x + 0 * layer(x), linear())


def route(x, *experts):
    chosen, result = bucket(x, len(experts)), x.clone()
    for index, expert in enumerate(experts):
        if (chosen == index).any():
            result[chosen == index] = expert(x[chosen == index]).tanh()
    return result


@trait("layers")
def routed_layers():
    return Apply(route, *(linear() for _ in range(5)))


@trait("layers", refusal="same (units|blocks|order)")
def routed_blocks():
    return Apply(route, *(Layer() for _ in range(4)))


@trait("layers")
def block_called_in_a_loop():
    return Apply(lambda x, first, second: first(second(first(x))), Layer(), Layer())


@trait("layers")
class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar, self.single = nn.Parameter(torch.tensor(0.9)), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.empty, self.transposed = nn.Parameter(torch.zeros(0, 2)), nn.Parameter(torch.randn(WIDTH, WIDTH).t())
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)

    def forward(self, x):
        return self.scalar * x[..., self.order] + (x @ self.transposed + self.single).tanh() + self.empty.sum()


@trait("layers", refusal="complex", tags="complex")
class ComplexWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(WIDTH // 2 + 1, dtype=torch.complex128))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.filter)


@trait("layers", tolerance=2e-5)
def single_precision_layer():
    return Apply(lambda x, layer: x + layer(x.float()).tanh().double(), linear().float())


def look_up(x, table):
    return x + table(bucket(x, table.num_embeddings))[:, None]


@trait("layers", refusal="sparse", tags="sparse", clashes="dense")
def sparse_embedding():
    return Apply(look_up, nn.Embedding(11, WIDTH, sparse=True))


@trait("layers", refusal="sparse", tags="sparse", clashes="dense")
def sparse_embedding_tied_to_dense():
    table, head = nn.Embedding(WIDTH, WIDTH, sparse=True), Layer()
    head.linear.weight = table.weight
    return [Apply(look_up, table), head]


@trait("layers")
def padded_embedding():
    return Apply(look_up, nn.Embedding(3, WIDTH, padding_idx=0))


@trait("layers")
def weight_norm():
    return parametrizations.weight_norm(linear())


@trait("layers")
def pruned():
    return prune.l1_unstructured(linear(), "weight", 0.3)


@trait("layers")
def recurrent():
    return Apply(lambda x, cell: x + cell(x)[0], nn.GRU(WIDTH, WIDTH, batch_first=True))


@trait("layers")
def attention():
    def causal(x, layer):
        return layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype), is_causal=True)

    return Apply(causal, nn.TransformerEncoderLayer(WIDTH, 2, 6, dropout=0.0, batch_first=True, norm_first=True))


@trait("layers")
def channels_last():
    convolution = nn.Conv2d(2, 2, (1, 3), padding=(0, 1)).to(memory_format=torch.channels_last)
    return Apply(lambda x, layer: layer(x.reshape(-1, 2, 1, WIDTH // 2)).reshape(x.shape), convolution)


@trait("layers", refusal="compile")
def compiled_layer():
    return torch.compile(linear(), backend="eager")


@trait("layers")
def checkpointed_by_the_model():
    return Apply(
        lambda x, *layers: checkpoint(lambda x: layers[1](layers[0](x)), x, use_reentrant=False), Layer(), Layer()
    )


@trait("layers", refusal="autograd|differentiat")
def differentiates_in_forward():
    def force(x, first, second):
        training = torch.is_grad_enabled()
        with torch.enable_grad():
            position = x if x.requires_grad else x.detach().requires_grad_()
            slope = torch.autograd.grad(second(first(position)).sum(), position, create_graph=training)[0]
        return x + slope / 2

    return Apply(force, Layer(), Layer())


@trait("layers")
class InitialisedFromValues(Layer):
    def __init__(self):
        super().__init__()
        self.scale = 1 / self.linear.weight.norm().item()

    def forward(self, x):
        return super().forward(x) * self.scale


@trait("layers", refusal="reentrant")
def reentrant_checkpoint():
    def run(x, lift, layer):
        return checkpoint(layer, lift(x), use_reentrant=True)

    return Apply(run, Layer(), Layer())


@trait("layers")
class OddNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.ParameterDict({name: torch.randn(WIDTH) / 4 for name in ("a/b", "größe", "%2F", "0")})

    def forward(self, x):
        return x + sum(shift * (index + 1) for index, shift in enumerate(self.module.values())).tanh()


@trait("layers")
class QuantisedFrozenWeights(Layer):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8), requires_grad=False)
        self.scales = nn.Parameter(torch.rand(WIDTH).bfloat16(), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + x @ (self.codes * self.scales.double()) / 20


@trait("layers")
class LargeWeights(nn.Module):
    """Their gradients are summed where backward leaves them. Two get the same one, and one gets none on some ranks."""

    def __init__(self):
        super().__init__()
        self.base, self.change, self.rare = (nn.Parameter(torch.randn(WIDTH, 8192) / 100) for _ in range(3))

    def forward(self, x):
        x = x + x @ ((self.base + self.change) @ self.base.t()) / 4
        chosen = bucket(x, 4) == 0
        return x + chosen[:, None, None] * self.rare.sum(1) / 4 if chosen.any() else x
