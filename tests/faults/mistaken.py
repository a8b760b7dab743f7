"""Scripts whose ranks all make the same mistake, and so agree. The argument names which to run."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from tests.faults.common import Keywords, Net, batches, epoch_of, rank, run_named, samples, sgd, sharded, train

STEPS = 14


def fit(model, optimizer=None, **settings):
    train(model, optimizer or sgd(model.parameters()), **{"data": batches(STEPS), **settings})


def never_clear(model):
    optimizer = torch.optim.Adam(model.parameters())
    for _, x, y in batches(STEPS):
        F.mse_loss(model(x), y).backward()
        optimizer.step()


def zero_grad_forgotten():
    never_clear(DDP(Net()))


def zero_grad_forgotten_under_fsdp():
    never_clear(sharded(Net()))


def second_optimizer_not_cleared():
    net = Net()
    model, first, second = DDP(net), sgd(net.body.parameters()), torch.optim.Adam(net.head.parameters())
    fit(model, first, before_step=lambda step: second.step())


def layer_added_after_the_optimizer():
    net = Net()
    optimizer = sgd(net.parameters())
    net.head = nn.Sequential(net.head, nn.Linear(4, 4))
    fit(DDP(net), optimizer)


def second_model_in_no_optimizer():
    model, projection = DDP(Net()), DDP(nn.Linear(4, 4))
    fit(lambda x: projection(model(x)), sgd(model.parameters()))


def detached_features():
    net = Net()
    net.body.register_forward_hook(lambda module, inputs, output: output.detach())
    fit(DDP(net, find_unused_parameters=True))


def group_with_a_rate_of_0():
    net = Net()
    fit(DDP(net), sgd([{"params": net.body.parameters()}, {"params": net.head.parameters(), "lr": 0}]))


def cleared_before_the_step():
    model = DDP(Net())
    fit(model, before_step=lambda step: model.zero_grad())


def fine_tuning_in_bf16():
    model = DDP(Net().bfloat16())
    fit(lambda x: model(x.bfloat16()).float(), torch.optim.AdamW(model.parameters(), lr=2e-5))


def same_samples():
    fit(DDP(Net()), data=batches(STEPS, seed=7))


def same_samples_by_keyword_under_own_masks():
    model = DDP(Keywords(dropout=0.2))
    torch.manual_seed(rank())
    fit(lambda x: model(features=x), sgd(model.parameters()), data=batches(STEPS, seed=7))


def same_dropout_masks():
    model = DDP(Keywords(dropout=0.2))
    fit(lambda x: model(features=x), sgd(model.parameters()))


def epochs(make_loader):
    model = DDP(Net())
    optimizer, data = sgd(model.parameters()), samples(48)
    for _ in range(3):
        train(model, optimizer, epoch_of(make_loader(data)))


def set_epoch_forgotten():
    epochs(lambda data: DataLoader(data, 4, sampler=DistributedSampler(data)))


def loader_seeded_at_each_epoch():
    epochs(lambda data: DataLoader(data, 12, shuffle=True, generator=torch.Generator().manual_seed(rank())))


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), Net())
    model[2].weight = model[0].weight
    return model


def untied_by_to_empty():
    weights = tied().state_dict()
    with torch.device("meta"):
        model = tied()
    model.to_empty(device="cpu").load_state_dict(weights)
    fit(DDP(model))


def untied_by_assigning_weights():
    model = tied()
    model.load_state_dict({name: copy.deepcopy(each) for name, each in model.state_dict().items()}, assign=True)
    fit(DDP(model))


def spoil_backward(change, optimizer=torch.optim.Adam):
    """Rank 2's gradient of an activation is wrong once, at a step that is not checked by default."""
    net = Net()
    model, calls = DDP(net), iter(range(1, STEPS + 1))

    def watch_output(module, inputs, output):
        if next(calls) == 7 and rank() == 2:
            output.register_hook(change)

    net.body.register_forward_hook(watch_output)
    fit(model, optimizer(model.parameters(), lr=1e-3))


def with_element(gradient, value):
    return gradient.index_put((torch.tensor([1]), torch.tensor([2])), torch.tensor(value))


def huge_value_in_backward():
    spoil_backward(lambda gradient: with_element(gradient, 1e7))


def overflow_in_backward():
    spoil_backward(lambda gradient: with_element(gradient, 1e33))


def nan_in_backward():
    spoil_backward(lambda gradient: with_element(gradient, float("nan")))


def small_flip_in_backward():
    spoil_backward(lambda gradient: with_element(gradient, 1.5 * gradient[1, 2].item()))


def diverging():
    model = DDP(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)))
    fit(model, torch.optim.SGD(model.parameters(), lr=30))


def no_sampler_but_own_shuffles():
    model, data = DDP(Net()), samples(48)
    torch.manual_seed(rank())
    fit(model, data=epoch_of(DataLoader(data, 4, shuffle=True)))


def wrong_labels():
    fit(DDP(Net()), data=((step, x, y.flip(0)) for step, x, y in batches(STEPS)))


def gradients_halved():
    model = DDP(Net())
    fit(model, before_step=lambda step: [each.grad.mul_(0.5) for each in model.parameters()])


if __name__ == "__main__":
    run_named(globals())
