"""`hpcddp evaluate`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcddp.cli.launched import asks_for_help, launch, option_parser, options_from, options_in, show_help
from hpcddp.cli.parser import Parser
from hpcddp.cli.train_arguments import instantiate
from hpcddp.config.flags import RESERVED, add_flags
from hpcddp.config.options import Options
from hpcddp.errors import UsageError
from hpcddp.integrations.slurm import split_script_defaults
from hpcddp.launch.logs import log
from hpcddp.runs.folder import to_json
from hpcddp.workloads import loading

if TYPE_CHECKING:
    from hpcddp.launch.job import Job

DESCRIPTION = """\
Compute a run's held-out metrics, on any layout and number of ranks, and write
its outputs if asked. RUN is a run's folder or a checkpoint, in which nothing
changes. The workload has the run's options, unless you give others.

Under arrays and llm, give new files as --eval-data. Another --holdout, or a
--data with other samples, is refused: it could hold out rows that were trained."""

_OPTIONS = (
    "workload backend transport interface strategy stages balance shard_size tensor_parallel sequence_parallel "
    "batch_size global_batch_size deterministic precision cacheset stall_timeout startup_timeout"
).split()
_OWN = ("run", "best", "ema", "predictions", "json", "set")
_Arguments = tuple[argparse.Namespace, dict[str, Any], list[str]]  # its own, the core options, and the workload's flags


def _parser(names: list[str]) -> Parser:
    usage = "[mpirun -n N] hpcddp evaluate RUN [options] [workload's options]"
    parser = option_parser("evaluate", DESCRIPTION, names, usage=usage)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder or a checkpoint")
    parser.add_argument("--best", action="store_true", help="take the checkpoint with the best held-out metric")
    parser.add_argument("--ema", action="store_true", help="take the averaged weights")
    parser.add_argument(
        "--predictions",
        metavar="FILE.h5",
        type=Path,
        help="write the outputs there, as /outputs, in the data set's order",
    )
    parser.add_argument("--json", action="store_true", help="end with the metrics as one line of JSON")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="set a field of the workload")
    return parser


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    if asks_for_help(argv):
        return show_help(_parser(_OPTIONS).format_help)

    defaults, argv = split_script_defaults(argv)
    if defaults:  # a batch script's --out is for the commands that write a run
        argv = ["--backend", defaults["backend"], *argv]

    def parse() -> tuple[Options, _Arguments]:
        parsed, flags = _parser([name for name in _OPTIONS if name in RESERVED]).parse_known_args(argv)
        if flags and argv.index(flags[0]) < next(at for at, word in enumerate(argv) if Path(word) == parsed.run):
            raise UsageError(f"put RUN before {flags[0]}, as in `hpcddp evaluate RUN {flags[0]} ...`.")
        if training := [word for word in flags if word.partition("=")[0][2:].replace("-", "_") in RESERVED]:
            raise UsageError(f"{training[0]} is an option of train, and not of evaluate; drop it.")
        own = argparse.Namespace(**{name: vars(parsed).pop(name) for name in _OWN})
        return options_from(parsed), (own, options_in(parsed), flags)

    return launch(parse, _work)


def _work(job: "Job", options: Options, arguments: _Arguments) -> int:
    from hpcddp.training.evaluate import Request, evaluate_run
    from hpcddp.training.saved_run import SavedRun

    own, given, flags = arguments

    def complete(run: SavedRun) -> tuple[Options, object]:
        cls = loading.load_class(given.get("workload") or run.workload_name())
        later = Parser("evaluate", "", add_help=False)
        add_flags(later, Options, set(_OPTIONS).intersection(loading.core_option_names(cls)) - RESERVED)
        layout, left = later.parse_known_args(flags)
        return run.options_on(job.size, given | vars(layout)), instantiate(cls, run.fields_of(cls), left, own.set)

    predictions = own.predictions and own.predictions.expanduser()
    evaluation = evaluate_run(job, options, Request(own.run, own.best, own.ema, predictions), complete)
    if own.json:
        log.info(to_json(evaluation))
    return 0
