"""`hpcddp preview`: the llm workload's data as the model will see it, with no launcher, device or weights."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from hpcddp.cli.parser import Parser
from hpcddp.cli.train_arguments import TrainArguments
from hpcddp.errors import UsageError, counted
from hpcddp.launch.channel import Channel
from hpcddp.launch.logs import start_logging
from hpcddp.planning.choices import global_batch_size

if TYPE_CHECKING:
    from hpcddp.corpus.loading import Loaded
    from hpcddp.workloads.llm.data import LlmData

DESCRIPTION = """\
Show records with their [[trained tokens]] marked, their lengths, what is cut or
left out, the rows and steps of an epoch, and what the data check finds. It takes
the options of `train --workload llm`, and fills the cache that training uses."""


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser("preview", DESCRIPTION, usage="%(prog)s --base-model NAME --data FILES [options] [llm's options]")
    parser.add_argument("--records", type=int, default=2, metavar="N", help="to show of each entry (default 2)")
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="that the job will have (default 1)")
    own, words = parser.parse_known_args(argv)
    if own.records < 0 or own.ranks < 1:
        raise UsageError("--records must be 0 or more, and --ranks 1 or more; correct the number.")
    start_logging(0)
    named = any(word.partition("=")[0] in ("--workload", "--config") for word in words)
    arguments = TrainArguments(words if named else ["--workload", "llm", *words])
    options, llm = arguments.complete(Channel()), arguments.workload()

    # Imported late, so that --help does not wait for torch.
    from hpcddp.corpus import report
    from hpcddp.workloads.llm.data import LlmData

    if not isinstance(llm, LlmData):
        raise UsageError(f"preview is for --workload llm and its subclasses, and this is {options.workload}; drop it.")
    llm.streaming = False  # a stream has the same records, and only so are all of them checked
    llm.refresh_data()
    for loaded in llm.loaded:
        lines = *_records(llm, loaded, own.records), *llm.describe_data(loaded), _lengths(loaded)
        print(*lines, sep="\n", end="\n\n")
    training, held_out = llm.rows
    assert training is not None
    batch = global_batch_size(options, own.ranks)
    print(report.rows_line("training", training))
    if held_out is not None:
        print(report.rows_line("held out", held_out))
    print(f"an epoch is {counted(math.ceil(len(training) / batch), 'step')} at a global batch of {batch}")
    for warning in llm.data_warnings():
        print(f"hpcddp: warning: {warning}")
    shown, not_compared = llm.hpcddp_data_verdict or (None, [])
    print(f"data      {f'passed: {shown}' if shown else 'not applicable: there was nothing to compare'}")
    for each in not_compared:
        print(f"          not compared: {each}")
    return 0


def _records(llm: "LlmData", loaded: "Loaded", count: int) -> Iterator[str]:
    """The first records of each entry, whole."""
    import numpy as np

    from hpcddp.corpus.report import marked_tokens

    for entry, records in loaded.records.items():
        for number, record in enumerate(records[:count], 1):
            sequences = loaded.store.sequences_of(np.array([record])).tolist()
            for part, sequence in enumerate(sequences, 1):
                tokens, trained = loaded.store[sequence]
                which = f", sequence {part} of {len(sequences)}" if len(sequences) > 1 else ""
                which = f", {('chosen', 'rejected')[part - 1]}" if llm.reads_pairs else which
                learned = f", {trained.sum():,} trained" if trained.any() else ""
                learned = f", label {loaded.store.label(record)}" if llm.objective == "classify" else learned
                yield f"{entry}, record {number}{which}: {counted(len(tokens), 'token')}{learned}"
                yield f"  {marked_tokens(tokens, trained, llm.decode, most=len(tokens), runs=len(tokens))}\n"


def _lengths(loaded: "Loaded") -> str:
    import numpy as np

    lengths = loaded.store.lengths(np.arange(loaded.store.summary["sequences"]))
    least, median, most, longest = np.percentile(lengths, [0, 50, 95, 100], method="higher").tolist()
    return f"{loaded.names}: lengths from {least:,} to {longest:,} tokens; half within {median:,}, 95% within {most:,}"
