"""Traces one rank of the 8B job of docs/trainium.md at its true shapes, and describes each graph that it makes.

It runs on XLA's CPU device, in the environment of `make test-xla`. Nothing is compiled or executed, and no weight gets
any memory. AWS's attention kernel comes with its compiler, so an opaque call with results of its shapes stands in
for it. Further arguments are further options of `train`.
"""

import argparse
import gc
import json
import math
import os
import re
import shlex
import tempfile
from collections import defaultdict, deque
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import SimpleNamespace

# torch_xla reads these at import. Without the last, it leaves out the all-reduces of a process that is alone.
os.environ.update(PJRT_DEVICE="CPU", XLA_DISABLE_FUNCTIONALIZATION="0", XLA_ALWAYS_ALLREDUCE="1")

import numpy as np
import torch
import torch_xla
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

from benchmarks.gpu.inputs import write_records, write_tokenizer
from hpcddp.backends.neuron_attention import NkiFlash
from hpcddp.backends.xla import XlaBackend
from hpcddp.checks.replay.repeats import Repeats
from hpcddp.cli import plan
from hpcddp.engine.engine import Engine
from hpcddp.launch.channel import Channel
from hpcddp.launch.progress import Progress
from hpcddp.launch.topology import Topology, own_rank_info
from hpcddp.parallel.zero_rows import RowShardedOptimizer
from hpcddp.patches import replaced
from hpcddp.planning.choices import fixed_config, layout_words
from hpcddp.planning.machine import describe_machine
from hpcddp.tensors import traced_digests
from hpcddp.tensors.placement import LocalTensor
from hpcddp.training import precompile
from hpcddp.training.auto_layout import plan_workload
from hpcddp.training.run_plan import make_run_plan
from hpcddp.workloads.defaults import with_defaults
from hpcddp.world import World
from tests.docs import documented
from tests.launching import ROOT

XLAC = torch_xla._XLAC
MACHINE = describe_machine("trn1.32xlarge", 2, None, "auto", None)
_TILE = 128 * 512  # elements; Neuron's compiler makes about one instruction for each
_FREE = ("parameter", "constant", "reshape", "broadcast", "tuple", "get-tuple-element", "opt-barrier")


class EchoChannel(Channel):
    """Rank 1, whose peers all say what it does. Unlike rank 0, it builds no weights."""

    rank, size = 1, MACHINE.ranks

    def __init__(self):
        self._sent = deque()

    def _send(self, raw, to):
        self._sent.append(raw.copy())

    def _receive(self, raw, source):
        raw[:] = self._sent.popleft()

    def _gather(self, raw, everywhere):
        return np.tile(raw, (self.size, 1))

    def sum(self, array):
        return array * self.size

    def broadcast(self, value, root=0):
        return value


@dataclass(frozen=True)
class Size:
    inputs: int
    operations: int
    tiles: int  # of the results of its operations
    collectives: int
    groupings: int  # of the ranks
    remainders: int
    kernels: int  # calls of AWS's


def size_of(hlo):
    entry = hlo[hlo.index("\nENTRY ") :]
    results = re.findall(r" = \w+\[([\d,]*)\]\S* ([\w-]+)\(", entry)
    sizes = [math.prod(map(int, filter(None, shape.split(",")))) for shape, name in results if name not in _FREE]
    groups = re.findall(r"replica_groups=(\{[0-9,{}]*\})", entry)
    counts = entry.count(" parameter("), entry.count(" = "), sum(-(-size // _TILE) for size in sizes)
    return Size(*counts, len(groups), len(set(groups)), hlo.count(" remainder("), hlo.count('target="flash_'))


class OpaqueFlash(NkiFlash):
    """hpcddp's own wrapper, around calls that XLA knows only by their operands and results, as it does NKI's."""

    def load(self):
        def forward(query, key, value, seed, logit_bias, **_):
            rows, heads, size, tokens = query.shape
            shapes = [(rows, heads, tokens, size), (rows, heads, 128, tokens // 128)]
            return stablehlo_custom_call(
                [query, key, value, logit_bias], "flash_fwd", shapes, [query.dtype, torch.float]
            )

        def backward(*operands, logit_bias_ref, **_):
            given, query = [*operands[:-1], logit_bias_ref], operands[0]
            return stablehlo_custom_call(given, "flash_attn_bwd", [query.shape] * 3, [query.dtype] * 3)

        self._forward, self._backward = defaultdict(lambda: forward), defaultdict(lambda: backward)  # for any grid
        self._config = SimpleNamespace


class TracingBackend(XlaBackend):
    """Where a graph would be compiled and run, it is described, and its results become inputs without memory."""

    def __init__(self, job):
        super().__init__(job, MACHINE.choice)
        self.device = torch_xla.device()
        self.graphs = defaultdict(dict)  # by what they are for, each distinct one's size
        self.purpose = "the rest"

    def attention_kernels(self):
        return [OpaqueFlash()]

    def end_step(self):
        held = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter) and item.is_xla]
        held += [tensor.grad for tensor in held if tensor.is_leaf and tensor.grad is not None]
        by_id = {XLAC._xla_get_tensor_id(tensor): tensor for tensor in held}
        self._describe([by_id[key] for key in sorted(by_id)], self.purpose)  # in the step marker's order
        XLAC._clear_pending_irs(str(self.device))
        XLAC._set_all_reduce_token(XLAC._xla_get_default_device(), None)
        torch.clear_autocast_cache()

    synchronize = end_step

    def _describe(self, tensors, purpose):
        if pending := [one for one, waits in zip(tensors, XLAC._check_tensor_need_materialization(tensors)) if waits]:
            hlo = XLAC._get_xla_tensors_hlo(pending)
            if hash(hlo) not in self.graphs[purpose]:
                self.graphs[purpose][hash(hlo)] = size_of(hlo)

    def reading(self, method):
        """Has a method that copies a tensor to the host describe the graph that this would run, and give zeros."""

        def read(tensor, *args, **kwargs):
            if not tensor.is_xla or (method.__name__ == "to" and args[:1] != ("cpu",)):
                return method(tensor, *args, **kwargs)
            self._describe([tensor], self.purpose)
            return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)

        return read

    @contextmanager
    def labelling(self, owner, name, purpose):
        """Files the graphs that a function makes under this purpose."""
        function = getattr(owner, name)

        def labelled(*args, **kwargs):
            with replaced(self, "purpose", purpose):
                return function(*args, **kwargs)

        with replaced(owner, name, labelled):
            yield


def write_inputs(model, sizes):
    """The files that the command names: the model's configuration with a stand-in tokenizer, and some records."""
    write_tokenizer(model, 512)
    config = json.loads((ROOT / "tests/llm/configs/Llama-3.1-8B/config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"bos_token_id": 0, "eos_token_id": 1} | sizes))
    write_records(Path("chat.jsonl"), 200, 512, 64, seed=0)


def trace(words, sizes):
    """Returns the layout, and the graphs of the steps, the default checks and an evaluation."""
    command = shlex.split(documented("docs/trainium.md", "--strategy auto"))
    write_inputs(Path(command[command.index("--base-model") + 1]), sizes)
    options, workload = plan.load([*command[command.index("--workload") :], "--from-scratch", "--steps", "2", *words])
    options = with_defaults(options, workload, has_bf16=True)
    nodes = [replace(own_rank_info(node), kernel=str(node)) for node in range(MACHINE.nodes)]
    topology = Topology(1, [node for node in nodes for _ in range(MACHINE.ranks_per_node)])
    job = SimpleNamespace(rank=1, size=MACHINE.ranks, channel=EchoChannel(), topology=topology, progress=Progress())
    job.first_reason = lambda own: own
    backend = TracingBackend(job)
    workload.prepare()  # which runs a backward pass, after which autograd takes no new device

    def best_layout(samples, batch):
        return plan_workload(MACHINE, options, workload, lambda: samples, batch).fitting[0].config

    def reference_as_root(*args, trace_reference=precompile.trace_reference):
        with replaced(job.channel, "on_root", lambda action: action()):
            trace_reference(*args)

    run_plan = make_run_plan(job, MACHINE.choice, options, workload, fixed_config(options), None, best_layout)
    os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"  # under which values are taken for garbage
    with ExitStack() as stack:
        for owner, name, value in (
            (LocalTensor, "assign", lambda *_: None),
            (RowShardedOptimizer, "weights_loaded", lambda *_: None),
            (torch.Tensor, "cpu", backend.reading(torch.Tensor.cpu)),
            (torch.Tensor, "to", backend.reading(torch.Tensor.to)),
            (precompile, "trace_reference", reference_as_root),
        ):
            stack.enter_context(replaced(owner, name, value))
        for owner, name, purpose in (
            (Engine, "forward_backward_parts", "microbatch"),
            (Engine, "step", "update"),
            (Engine, "evaluate", "evaluation"),
            (Repeats, "run", "replay"),
            (precompile, "trace_reference", "reference"),
            (traced_digests, "_read_batch", "digests"),
        ):
            stack.enter_context(backend.labelling(owner, name, purpose))
        precompile.extract_graphs(World(job, backend), run_plan)
    return run_plan.config, backend.graphs


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sizes", type=json.loads, default={}, help="changes to config.json, as a JSON object")
    parser.add_argument("--json", action="store_true", help="print each graph's size, and no table")
    args, words = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["HPCDDP_CACHE"] = folder
        config, graphs = trace(words, args.sizes)
    sizes = {purpose: [asdict(size) for size in found.values()] for purpose, found in graphs.items()}
    if args.json:
        print("RESULT", json.dumps(sizes))
        return
    print(" ".join(layout_words(config)), "\nEach figure is the largest of any such graph.")
    print(f"{'':12}{'graphs':>8}", *(f"{name:>12}" for name in Size.__annotations__))
    for purpose, found in sizes.items():
        print(f"{purpose:12}{len(found):8}", *(f"{max(size[name] for size in found):12,}" for name in found[0]))
    print("Neuron's limits are 50,000 inputs, as hpcddp sets it, 12 groupings, and 5 million instructions.")


if __name__ == "__main__":
    main()
