"""A recomputed block that keeps some results has the bits of one that is not recomputed."""

import pytest
import torch
from torch import nn

import hpcddp


class Block(nn.Module):
    """It changes one product's result in place, and draws numbers between the products."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4), nn.ELU(inplace=True))

    def forward(self, rows):
        heads = self.layers(rows)[None, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)[0, 0].sin()


@pytest.mark.parametrize("keep", ["products", "narrow", "attention"])
def test_the_gradients_are_those_without_recomputation(keep):
    def gradients(world, **options):
        torch.manual_seed(0)
        model, batch = nn.Sequential(Block(), Block()), torch.randn(2, 6, 4)
        engine = hpcddp.parallelize(
            world, model, loss=nn.MSELoss(), optimizer=lambda own: torch.optim.SGD(own.parameters()), **options
        )
        engine.forward_backward(*batch)
        assert len(engine.parallel.recomputed) == 2 * len(options)
        return [weight.grad for weight in model.parameters()]

    with hpcddp.init(backend="cpu") as world:
        torch.testing.assert_close(gradients(world, keep_activations=keep), gradients(world), rtol=0, atol=0)
