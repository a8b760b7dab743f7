"""The pass of the starting model over a run's pairs, by the very model that then trains, so that none is held twice.

Each batch's results are appended to a file in the run's folder, which a kill, a resume and `evaluate` go on from.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from hpcddp.data.order import samples_at
from hpcddp.data.token_rows import IGNORED, TokenRows, tokens_of
from hpcddp.engine.engine import Engine
from hpcddp.errors import UsageError, counted
from hpcddp.launch import signals
from hpcddp.launch.logs import log
from hpcddp.runs.folder import STARTING_LOG_PROBS as FILE
from hpcddp.runs.folder import sync_to_disk, writing
from hpcddp.training.run_plan import RunPlan
from hpcddp.training.warm_start import WarmStart
from hpcddp.workloads.llm.objective import FromLogits
from hpcddp.workloads.llm.preferences import ENTRY, key_of

_REPORT_SECONDS = 10
# By how much a sequence's sum may differ between layouts and devices, as a share of its size.
_TOLERANCE = {False: 1e-4, True: 2e-2}
Row = tuple[TokenRows, int]


class StartingPass:
    """`sources` are the folders that may hold earlier results, and `folder` is this run's, if it is to keep them."""

    def __init__(self, engine: Engine, run_plan: RunPlan, sources: Sequence[Path], folder: Path | None) -> None:
        self._engine, self._run_plan, self._channel = engine, run_plan, engine.parallel.channel
        self._known, self._path = run_plan.workload.hpcddp_starting_log_probs, folder and folder / FILE
        self._entries: np.ndarray = self._channel.on_root(lambda: _read(sources))
        self._width = -(-run_plan.global_batch_size // (run_plan.mesh.data_size * run_plan.microbatches))

    def run(self, steps: int, has_trained: bool) -> bool:
        """Reads what is missing of the held-out rows and of those of so many steps, and says if it got to the end.

        Every rank must call it. The engine has the weights that the workload built, and in a run that has not yet
        trained also those of --init-from. Such a run forgets what another model has read.
        """
        self._known.replace(self._entries)
        wanted = self._rows(steps)
        read, missing = self._sorted_out(wanted)
        if has_trained and missing and (source := self._run_plan.options.init_from) is not None:
            log.info(f"the run began with the weights of {source}, which have yet to read some of its samples")
            WarmStart(self._engine.parallel.job, source, self._run_plan.workload)(self._engine.parallel)
        if len(self._entries) and (missing or not has_trained):
            sample = read or self._sorted_out(self._rows(1))[0]
            if sample and not self._agrees(sample[: self._width * self._run_plan.mesh.data_size]):
                if has_trained:
                    raise UsageError(
                        f"the model that the run started from gives other log-probabilities now than {FILE} holds, and "
                        f"it has yet to read {counted(len(missing), 'sample')}; restore --base-model and --init-from."
                    ).on_every_rank()
                log.warning(f"{FILE} is of another starting model, so it is made anew.")
                self._entries, missing = self._entries[:0], wanted
        self._channel.on_root(self._begin_file)
        finished = self._read_all(missing, len(wanted))
        self._known.replace(self._entries)
        return finished

    def _rows(self, steps: int) -> list[Row]:
        """In the order of training, so that a batch here is a microbatch there."""
        plan, (training, held_out) = self._run_plan, self._run_plan.workload.hpcddp_samples
        count = min(steps * plan.global_batch_size, len(training))
        if steps and getattr(plan.samples, "dataset", None) is not training:  # a subclass's may hold any of the rows
            count = len(training)
        order = samples_at(np.arange(count), plan.options.seed, len(training)).tolist()
        evaluated = range(len(held_out)) if held_out is not None and plan.held_out is not None else ()
        return [(training, index) for index in order] + [(held_out, index) for index in evaluated]

    def _sorted_out(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        """Those of which every sequence has been read, and the others."""
        job, known = self._engine.parallel.job, np.zeros(len(rows), np.int64)
        with job.progress.long(f"looking through {FILE}"):
            for place in range(job.rank, len(rows) if len(self._entries) else 0, job.size):
                known[place] = all(self._known.sum_of(key) is not None for key in _keys(rows[place]))
        known = self._channel.sum(known)
        return list(itertools.compress(rows, known)), list(itertools.compress(rows, known == 0))

    def _agrees(self, rows: list[Row]) -> bool:
        now, tolerance = self._read_batch(rows), _TOLERANCE[self._engine.parallel.precision.mixed]
        before = np.array([self._known.sum_of(int(key)) for key in now["key"]])
        return bool(np.abs(now["sum"] - before).sum() <= tolerance * (np.abs(before).sum() + len(before)))

    def _read_all(self, missing: list[Row], wanted: int) -> bool:
        if not missing:
            return True
        kept = f"; {wanted - len(missing):,} are known already" if len(missing) < wanted else ""
        log.info(f"the starting model reads {counted(len(missing), 'sample')}, once{kept}")
        found, done, began = [self._entries], 0, time.monotonic()
        reported = began
        for rows in _batches(missing, self._width * self._run_plan.mesh.data_size):
            self._engine.parallel.job.progress.mark("the starting model's pass")
            found.append(self._read_batch(rows))
            self._channel.on_root(lambda: self._append(found[-1]))
            done, now = done + len(rows), time.monotonic()
            if self._path is not None and self._channel.any(signals.requested.is_set()):
                break
            if now - reported > _REPORT_SECONDS and done < len(missing):
                left, reported = (now - began) / done * (len(missing) - done), now
                log.info(f"the starting model has read {done:,} of {len(missing):,} samples; about {left:,.0f} s left")
        self._channel.on_root(lambda: sync_to_disk(self._path) if self._path else None)
        self._entries = np.concatenate(found)
        log.info(
            f"the starting model has read {done:,} of {len(missing):,} samples in {time.monotonic() - began:,.1f} s"
        )
        return done == len(missing)

    def _read_batch(self, rows: list[Row]) -> np.ndarray:
        """All ranks' entries. A short batch is filled with repeats, since a split model needs every rank."""
        model, first = self._engine.parallel, self._engine.data_rank * self._width
        own = rows[first : first + self._width]
        filled = (own or rows[:1]) * (self._width if model.backend.lazy else 1)
        inputs, target = default_collate([samples[index] for samples, index in filled[: self._width]])
        log_probs = self._channel.together(lambda: self._log_probs(inputs, tokens_of(target)))
        entries = np.empty(0, ENTRY)
        if own and log_probs is not None and model.mesh.index("tensor") == 0:
            sequences = [sequence for samples, index in own for sequence in samples.records(index)]
            ends = np.cumsum([trained.sum() for _, trained in sequences])
            sums = [each.sum() for each in np.split(log_probs, ends)[:-1]]
            entries = np.array(list(zip(map(key_of, sequences), sums)), ENTRY)
        entries = np.concatenate(self._channel.allgather(entries))
        if not np.isfinite(entries["sum"]).all():
            raise UsageError(
                "the starting model gives a log-probability that is not finite; try --precision fp32, and check that "
                "--base-model and --init-from hold sound weights."
            ).on_every_rank()
        return entries

    def _log_probs(self, inputs: Any, tokens: torch.Tensor) -> np.ndarray | None:
        """Of the trained tokens, in their order; None on a stage that does not compute them."""
        engine, model = self._engine, self._engine.parallel
        backend, chunked = model.backend, model.forward_pass.gives_loss
        with torch.no_grad(), engine.eval_mode(), engine.passes.evaluating(), backend.seeded(0):
            with model.precision.autocast(backend.device.type):
                output = engine.passes.predict(inputs, {"tokens": tokens} if chunked else None)
                if output is not None and not chunked:
                    plain = FromLogits(output.logits, backend.to_device(tokens))
                    output = plain.log_probs, plain.target
            backend.end_step()
        if output is None:
            return None
        log_probs, targets = (each.cpu() for each in output)
        return np.asarray(log_probs[targets != IGNORED].double().numpy())

    def _begin_file(self) -> None:
        """Drops what a kill has left of an entry, and takes over the entries that came from another folder."""
        if self._path is None or (self._path.exists() and self._path.stat().st_size == self._entries.nbytes):
            return
        with writing(self._path):
            self._path.with_suffix(".tmp").write_bytes(self._entries.tobytes())
            self._path.with_suffix(".tmp").replace(self._path)

    def _append(self, entries: np.ndarray) -> None:
        if self._path is not None:
            with writing(self._path), self._path.open("ab") as file:
                file.write(entries.tobytes())


def _read(folders: Sequence[Path]) -> np.ndarray:
    content = next((path.read_bytes() for folder in folders if (path := folder / FILE).exists()), b"")
    return np.frombuffer(content, ENTRY, len(content) // ENTRY.itemsize)


def _keys(row: Row) -> Iterator[int]:
    return map(key_of, row[0].records(row[1]))


def _batches(rows: list[Row], size: int) -> Iterator[list[Row]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
