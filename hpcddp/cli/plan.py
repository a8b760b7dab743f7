"""`hpcddp plan`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hpcddp.cli.parser import Parser
from hpcddp.cli.train_arguments import TrainArguments
from hpcddp.config.flags import add_flags
from hpcddp.config.options import Options, parse_size
from hpcddp.errors import UsageError
from hpcddp.instances import known_types
from hpcddp.launch.channel import Channel
from hpcddp.planning.choices import LAYOUT_OPTIONS, global_batch_size
from hpcddp.planning.machine import describe_machine
from hpcddp.workloads import loading
from hpcddp.workloads.defaults import with_defaults
from hpcddp.world import importing

EXAMPLES = """\
examples:
  hpcddp plan --instance trn1.32xlarge --nodes 2 --workload llm --base-model Llama-3.1-8B --optimizer adamw
  hpcddp plan --instance p5.48xlarge --workload llm --base-model Llama-3.1-8B --lora-rank 16
  hpcddp plan --instance cpu --ranks 4 --workload gpt --data book.txt"""


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except UsageError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80G") from None


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """plan's own options, and the words that are `train`'s."""
    parser = Parser(
        "plan",
        "List the layouts that a job can have, with the memory of each, and print the sbatch line for the best.\n"
        "It takes every option of train, and keeps the parts of the layout that those give.",
        usage="%(prog)s --instance TYPE [--nodes N] [options] [train's options]",
        epilog=EXAMPLES,
    )
    add = parser.add_argument
    add("--instance", required=True, metavar="TYPE", help=f"{known_types()}, cpu or cuda")
    add("--nodes", type=int, default=1, metavar="N", help="number of nodes (default 1)")
    add("--ranks", type=int, metavar="N", help="ranks on each node (default: one for each NeuronCore or GPU)")
    add("--rank-memory", type=_size, metavar="SIZE", help="such as 80G (default: the instance's, or this machine's)")
    add("--all", action="store_true", help="list every layout, and not only the first few")
    return parser.parse_known_args(argv)


def load(words: list[str]) -> tuple[Options, Any]:
    """`train`'s options, with the strategy left open unless it is given, and the workload."""
    arguments = TrainArguments(words, {"strategy": "auto"})
    options, workload = arguments.complete(Channel()), arguments.workload()
    if not set(LAYOUT_OPTIONS).issubset(loading.core_option_names(type(workload))):
        # The workload has a field of that name, so no line could ask for more.
        options = replace(options, tensor_parallel=options.tensor_parallel or 1)
    return options, workload


def _without_layout(words: list[str], workload: Any) -> list[str]:
    parser = Parser("plan", "", add_help=False)
    replaced = {*LAYOUT_OPTIONS, "batch_size", "global_batch_size"}
    add_flags(parser, Options, replaced.intersection(loading.core_option_names(type(workload))))
    return parser.parse_known_args(words)[1]


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    own, words = parse(argv)
    with importing():
        options, workload = load(words)
    machine = describe_machine(own.instance, own.nodes, own.ranks, options.backend, own.rank_memory)
    batch = global_batch_size(options, machine.ranks)

    with importing():
        from hpcddp.planning import listing
        from hpcddp.training.auto_layout import plan_workload
        from hpcddp.training.run_plan import check_optimizer_options, load_samples

    check_optimizer_options(options, workload)
    options = with_defaults(options, workload, has_bf16=machine.backend != "cpu", backend=machine.backend)
    plan = plan_workload(machine, options, workload, lambda: load_samples(workload, options.seed), batch)
    if not (plan.fitting or plan.uncounted or plan.too_large):
        raise UsageError(listing.nothing_fits(plan))
    print(listing.plan_text(plan, own.all), end="\n\n")
    if plan.fitting:
        print(listing.submit_command(plan, own.instance, _without_layout(words, workload)))
    else:
        print(f"On these nodes, {listing.nothing_fits(plan)}")
    return 0
