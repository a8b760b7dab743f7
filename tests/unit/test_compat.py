"""Each private name of torch's that hpcddp relies on still exists, and still does what it is relied on for."""

import importlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import prune

from hpcddp import callers, compat


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_tensors():
    weight, seen = nn.Parameter(torch.ones(2)), []
    assert compat.is_view(weight[:1])
    assert not compat.is_view(weight)
    weight.detach().add_(1)
    assert compat.version_of(weight) == 1
    weight.register_hook(seen.append)
    weight.register_post_accumulate_grad_hook(seen.append)
    assert [len(table) for table in compat.gradient_hooks(weight)] == [1, 1]
    other = nn.Parameter(torch.ones(2))
    compat.attach_gradient_hooks(weight, other)
    other.sum().backward()
    assert len(seen) == 2


def test_swapping_a_weight_that_is_weakly_referred_to():
    layer = nn.LSTM(1, 1)
    compat.swap_tensors(layer.weight_ih_l0, nn.Parameter(torch.zeros(3)))
    assert layer.weight_ih_l0.shape == (3,)


def test_operators_and_graph_nodes():
    written = []

    class Mode(compat.dispatch_mode()):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            written.extend(compat.written_arguments(operator, args, kwargs or {}))
            return operator(*args, **(kwargs or {}))

    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    target = torch.ones(1)
    with Mode():
        target.add_(target + 1)
    assert [tensor is target for tensor in written] == [True]
    assert compat.python_function_of(Same.apply(torch.ones(1, requires_grad=True)).grad_fn) is Same


def test_modules():
    layer = nn.Linear(2, 2)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    layer.register_full_backward_hook(print)
    assert list(compat.own_parameters(layer)) == ["weight", "bias"]
    assert set(compat.own_buffers(layer)) == compat.non_persistent_buffers(layer) == {"cache"}
    assert [len(table) for table in compat.backward_hooks(layer)] == [0, 1]
    prune.identity(layer, "weight")
    assert len(compat.forward_hooks(layer)) == 1
    assert "weight" in compat.refreshed_attributes(layer)
    compiled = torch.compile(layer, backend="eager")
    assert compat.uncompiled(compiled) is layer
    assert [compat.plain_name(name) for name, _ in compiled.named_parameters()] == ["bias", "weight_orig"]
    assert compat.is_initialised(layer)
    assert not compat.is_initialised(nn.Module.__new__(nn.Module))
    assert isinstance(nn.BatchNorm2d(1), compat.BatchNorm)
    assert isinstance(nn.Conv1d(1, 1, 1), compat.Convolution)
    assert isinstance(nn.Dropout2d(), compat.Dropout)


def test_optimizers():
    optimizer, inside = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    compat.mark_stepped(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    optimizer.register_step_post_hook(lambda *_: inside.extend(callers.optimizers_in_step()))
    optimizer.step()
    assert [len(table) for table in compat.step_hooks(optimizer)] == [0, 1]
    assert inside == [optimizer]
    overridden = {name for name in vars(compat.zero_redundancy_optimizer()) if not name.startswith(("__", "_abc"))}
    assert overridden <= set(dir(ZeroRedundancyOptimizer))


def test_process_groups(group):
    compat.default_store().set("key", "value")
    before, output = compat.collectives_run(group), torch.zeros(2)
    compat.all_gather_single(output, torch.ones(2))
    assert compat.collectives_run(group) == before + 1
    compat.reduce_scatter_single(output, 2 * output)
    assert output.tolist() == [2, 2]
    importlib.import_module("torch.distributed.tensor")
    assert hasattr(compat.functional_collectives(), "all_reduce")
    nn.parallel.DistributedDataParallel(nn.Linear(1, 1), **compat.without_buffer_sync())
    for module, names in compat.CHECKPOINT_METADATA.items():
        assert all(hasattr(importlib.import_module(module), name) for name in names.split())


def test_fsdp_leaves_an_unused_input_without_a_gradient(group):
    class First(nn.Linear):
        def forward(self, used, unused):
            compat.keep_missing_gradients(unused)
            return super().forward(used) + 0

    layer = fully_shard(First(2, 2), mesh=init_device_mesh("cpu", (1,)))
    assert compat.is_dtensor(layer.weight)
    assert type(compat.shard_of(layer.weight)) is torch.Tensor
    assert not compat.is_strided_shard(layer.weight.placements[0])
    assert compat.reduce_unused_parameters(layer) == (torch.__version__ >= "2.13")
    with compat.implicit_replication():
        assert compat.is_dtensor(layer.bias + torch.ones(2))
    used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    layer(used, unused).sum().backward()
    assert unused.grad is None


def test_fsdp_gathers_some_weights_in_another_type_and_goes_back(group):
    mesh, seen = init_device_mesh("cpu", (1,)), []
    model = nn.Sequential(nn.Linear(2, 2))
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh)
    compat.start_fsdp(model)
    model[0].register_forward_pre_hook(lambda layer, _: seen.append((layer.weight.itemsize, layer.bias.itemsize)))
    for dtype in (torch.bfloat16, None, torch.bfloat16):
        compat.gather_as(model[0], [model[0].weight], dtype)
        with torch.autocast("cpu", torch.bfloat16):
            model(torch.ones(1, 2)).sum().backward()
    assert seen == [(2, 4), (4, 4), (2, 4)]
    assert torch.equal(compat.shard_of(model[0].weight.grad), torch.full((2, 2), 3.0))


def test_a_scaled_product():
    ones = torch.ones(16, 16).to(torch.float8_e4m3fn)
    product = compat.scaled_mm(ones, ones.t(), torch.tensor(2.0), torch.tensor(4.0), fast=True)
    assert torch.equal(product, torch.full((16, 16), 128, dtype=torch.bfloat16))
