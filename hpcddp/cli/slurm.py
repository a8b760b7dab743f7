"""`hpcddp slurm`: print a batch script."""

from collections.abc import Sequence

from hpcddp.cli.parser import Parser
from hpcddp.instances import known_types
from hpcddp.integrations.slurm import DEFAULT_INSTANCE, LAUNCHERS, batch_script
from hpcddp.launch.signals import DEFAULT_SIGNAL_LEAD

EXAMPLES = """\
examples:
  hpcddp slurm --instance-type trn1.32xlarge --nodes 4 -- train --steps 1000 > job.sh
  hpcddp slurm --gpus-per-node 8 --sbatch=--account=lab --setup 'module load cuda' -- run train.py > job.sh
  hpcddp slurm --tasks-per-node 16 --nodes 2 -- doctor > job.sh"""


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(
        "slurm",
        "Print a batch script that runs train (the default), evaluate, run or doctor.",
        usage="%(prog)s [options] [-- COMMAND AND ITS OPTIONS]",
        epilog=EXAMPLES,
    )
    add = parser.add_argument
    add("--instance-type", metavar="TYPE", help=f"AWS's nodes: {known_types()}; default {DEFAULT_INSTANCE}")
    add("--gpus-per-node", type=int, metavar="N", help="GPU nodes, with one rank per GPU")
    add("--tasks-per-node", type=int, metavar="N", help="CPU nodes; with --instance-type, the ranks on each")
    add("--nodes", type=int, default=1, metavar="N", help="number of nodes (default 1)")
    add("--launcher", choices=list(LAUNCHERS), default="srun", help="what starts the ranks (default srun)")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="an #SBATCH option; may be repeated")
    add("--setup", action="append", default=[], metavar="LINE", help="a shell line to run first; may be repeated")
    add(
        "--signal-lead",
        type=int,
        default=DEFAULT_SIGNAL_LEAD,
        metavar="SECONDS",
        help="how long before the time limit training saves and requeues; it must cover a step and a checkpoint "
        f"(default {DEFAULT_SIGNAL_LEAD})",
    )

    own: list[str] = []
    words = iter(argv)
    for word in words:
        if word == "--":
            break
        # argparse would take the value in `--sbatch --account=lab` for one of our own options.
        own.append(f"--sbatch={next(words, '')}" if word == "--sbatch" else word)
    options, unknown = parser.parse_known_args(own)
    if unknown:
        parser.error(f"{unknown[0]!r} is not an option of slurm; put the job's command and options after `--`")
    print(batch_script(list(words), **vars(options)), end="")
    return 0
