"""Progress and metrics: a bar at a terminal, plain lines in a log, and the run's files."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcddp.backends.peaks import peak_flops
from hpcddp.engine.engine import Engine
from hpcddp.errors import UsageError, counted
from hpcddp.launch.launchers import at_terminal
from hpcddp.launch.logs import log
from hpcddp.record import Record
from hpcddp.runs.folder import writing
from hpcddp.training.held_out import describe
from hpcddp.training.own_methods import OwnMethods
from hpcddp.training.run_plan import RunPlan

Listener = Callable[[dict[str, Any]], None]
_SLOW_STEP_SECONDS = 10  # past which a job that prints nothing looks hung
_RANKS_FILE_SECONDS = 10
_SHOWN_VALUES = 4  # of the workload's own, beyond which a line is too long to read
_BAR = "{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


def clock(seconds: float) -> str:
    """`1:02:03`."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


class MetricsLogger:
    def __init__(
        self, record: Record, run_plan: RunPlan, engine: Engine, own: OwnMethods, listener: Listener | None
    ) -> None:
        self._record, self._run_plan, self._engine, self._listener = record, run_plan, engine, listener
        self._job, self._own = record.job, own
        self._steps = self._logged_steps = 0
        self._seconds = self._logged_seconds = 0.0
        self._ranks_written = -float("inf")
        self._peak = peak_flops(engine.parallel.backend)
        self._bar: Any = None
        self._board = self._job.channel.together(self._open_board)
        if self._job.rank == 0 and at_terminal(self._job.launcher):
            from tqdm import tqdm

            # A launcher's pseudo-terminal does not know the real one's width.
            total, form = (None, "step {n_fmt}{postfix}") if run_plan.open_ended else (run_plan.last_step, _BAR)
            self._bar = tqdm(total=total, initial=engine.steps, bar_format=form, file=sys.stdout, ncols=79)

    def _open_board(self) -> Any:
        if not self._run_plan.options.tensorboard or self._record.folder is None:
            return None
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UsageError("--tensorboard needs the tensorboard package; pip install tensorboard.") from None
        with writing(folder := self._record.folder.path / "tensorboard"):
            return SummaryWriter(str(folder), purge_step=self._engine.steps + 1)

    def count(self, seconds: float) -> None:
        """Note a step that took this long."""
        self._steps += 1
        self._seconds += seconds
        if self._bar is not None:
            self._bar.update(self._engine.steps - self._bar.n)
        elif self._steps == 1 and seconds > _SLOW_STEP_SECONDS:
            every = counted(self._run_plan.options.log_interval, "step")
            log.info(f"the first step took {clock(seconds)}; a line of metrics follows every {every} (--log-interval)")

    def log(self, evaluation: dict[str, float] | None) -> None:
        """Every rank must call it."""
        engine, run_plan, step = self._engine, self._run_plan, self._engine.steps
        began = time.perf_counter()
        loss = engine.loss()  # waits for the device, whose time belongs to the steps
        self._seconds += time.perf_counter() - began
        pace = (self._seconds - self._logged_seconds) / max(1, self._steps - self._logged_steps)
        self._logged_steps, self._logged_seconds = self._steps, self._seconds
        own = (engine.compute_seconds / self._steps, self._seconds / self._steps, engine.parallel.backend.peak_memory())
        line: dict[str, Any] = {
            "step": step,
            "loss": loss,
            **self._own.logged(),
            "step_seconds": pace,
            "samples_per_second": run_plan.global_batch_size / pace,
            "grad_norm": engine.grad_norm(),
        }
        ranks = self._job.channel.gather(own)
        line["peak_memory_bytes"] = max((memory for _, _, memory in ranks), default=own[2])
        tokens = getattr(run_plan.workload, "tokens_per_sample", None)
        if tokens:
            line["tokens_per_second"] = line["samples_per_second"] * tokens
        if self._peak and (flops := getattr(run_plan.workload, "flops_per_sample", None)):
            line["mfu"] = line["samples_per_second"] * flops / (self._peak * self._job.size)
        if evaluation is not None:
            line["eval"] = evaluation
        if self._listener is not None:
            self._listener(line)
        folder = self._record.folder
        if folder is None:
            return
        folder.append("metrics.jsonl", line)
        self._show(line)
        self._own.on_log(line)
        if step == run_plan.last_step or time.monotonic() - self._ranks_written > _RANKS_FILE_SECONDS:
            columns = dict(zip(("compute_seconds", "step_seconds", "peak_memory_bytes"), zip(*ranks)))
            folder.write("ranks.json", {"step": step, "hosts": self._job.topology.hosts, **columns}, indent=None)
            self._ranks_written = time.monotonic()

    def _show(self, line: dict[str, Any]) -> None:
        step, last = line["step"], self._run_plan.last_step
        unit = "tokens" if "tokens_per_second" in line else "samples"
        own = {name: one for name, one in line.get("train", {}).items() if not name.endswith(("/lr", "/grad_norm"))}
        shown = "".join([f"{name} {value:.4g}  " for name, value in own.items()][:_SHOWN_VALUES])
        text = f"loss {line['loss']:<8.5g} {shown}{line[unit + '_per_second']:,.0f} {unit}/s"
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
        elif self._run_plan.open_ended:
            log.info(f"step {step}  {text}")
        else:
            log.info(
                f"step {step:>{len(str(last))}}/{last}  {text}  {clock((last - step) * line['step_seconds'])} left"
            )
        if "eval" in line:
            log.info(f"held out at step {step}: {describe(line['eval'], self._run_plan)}")
        if self._board is not None:
            for key, entry in line.items():
                named = (
                    {f"{key}/{name}": each for name, each in entry.items()} if isinstance(entry, dict) else {key: entry}
                )
                for name, value in named.items():
                    if name != "step" and value is not None:
                        with writing(Path(self._board.log_dir)):
                            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        bar, board, self._bar, self._board = self._bar, self._board, None, None
        if bar is not None:
            bar.close()
        if board is not None:
            with writing(Path(board.log_dir)):
                board.close()
