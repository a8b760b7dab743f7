"""`hpcddp export`: a run's weights as files that other tools load."""

from collections.abc import Sequence
from pathlib import Path

from hpcddp.cli.parser import Parser
from hpcddp.launch.logs import start_logging

DESCRIPTION = """\
Write a run's weights as safetensors, a tensor at a time. For the llm workload,
OUT is the base model's folder with the trained weights, or for LoRA a PEFT
adapter. It needs no launcher, and overwrites nothing."""


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser("export", DESCRIPTION)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder or a checkpoint")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("--best", action="store_true", help="take the checkpoint with the best held-out metric")
    parser.add_argument("--ema", action="store_true", help="take the averaged weights")
    parser.add_argument("--merge", action="store_true", help="fold LoRA's adapters into the model")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="of the weights, where float16 is refused if one would overflow; if unset, as trained (float32)",
    )
    args = parser.parse_args(argv)

    # Imported late, so that --help does not wait for torch.
    from hpcddp.export.run import export

    start_logging(0)
    print(export(args.run.expanduser(), args.out.expanduser(), args.best, args.merge, args.ema, args.dtype))
    return 0
