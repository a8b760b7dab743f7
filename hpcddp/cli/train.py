"""`hpcddp train`."""

from functools import partial
from typing import TYPE_CHECKING

from hpcddp.cli.launched import asks_for_help, launch, show_help
from hpcddp.cli.train_arguments import TrainArguments, make_parser
from hpcddp.config.flags import RESERVED, field_types
from hpcddp.config.options import Options
from hpcddp.config.values import peek
from hpcddp.launch import signals
from hpcddp.workloads import loading

if TYPE_CHECKING:
    from hpcddp.launch.job import Job


def _help(argv: list[str]) -> str:
    parsed = make_parser(RESERVED, config=False).parse_known_args(argv)[0]
    spec = getattr(parsed, "workload", None) or peek(argv, ["workload"]).get("workload")
    if spec is None:
        return make_parser().format_help()
    cls = loading.load_class(spec)
    core = make_parser(loading.core_option_names(cls), config="config" not in field_types(cls))
    return core.format_help() + "\n" + loading.flag_parser(cls).format_help()


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    if asks_for_help(argv):
        return show_help(lambda: _help(argv))
    signals.listen()

    def parse() -> tuple[Options, TrainArguments]:
        arguments = TrainArguments(argv)
        return arguments.first_options(), arguments

    def work(job: "Job", options: Options, arguments: TrainArguments) -> int:
        from hpcddp.training.startup import train

        # A workload's file may expect the device to be open, so it is imported earlier only where that is needed.
        early = partial(arguments.complete, job.channel) if arguments.needs_class else None
        status = train(job, options, arguments.workload, complete_options=early).result.exit_status
        assert status is not None
        return status

    return launch(parse, work)
