"""One attempt of a batch job, and whether another follows. docs/launchers.md gives the policy.

The batch scripts end in `python -m hpcddp.integrations.requeue COMMAND LAUNCHER...`.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpcddp.config.values import peek
from hpcddp.errors import EXIT_CRASH, EXIT_PARITY, EXIT_STALL, EXIT_STOPPED, EXIT_USAGE, HpcddpError, UsageError
from hpcddp.integrations.slurm import JOB_COMMANDS, default_out, last_value
from hpcddp.launch.signals import SIGNALS
from hpcddp.launch.stop_file import VARIABLE as STOP_FILE_VARIABLE
from hpcddp.runs.folder import STARTING_LOG_PROBS

FORMAT = 1
MAX_FRUITLESS_ATTEMPTS = 3
# A launcher that cannot reach a node waits for it long after the ranks have given their verdict.
LAUNCHER_GRACE_SECONDS = 20.0
# sinfo's states, with the marks of a cloud node that is off or starting, and without `*` (not responding).
USABLE_NODE = r"(idle|mixed|allocated|completing|planned)[~#%!+-]?"


@dataclass
class State:
    """What one attempt leaves for the next."""

    checkpoints: list[str] = field(default_factory=list)
    fruitless_attempts: int = 0

    @classmethod
    def load(cls, path: Path) -> "State":
        if not path.exists():
            return cls()
        saved = _read_json(path)
        if saved.get("format") != FORMAT or not {"checkpoints", "fruitless_attempts"} <= saved.keys():
            raise UsageError(
                f"{path} is damaged or has format {saved.get('format')}, and this hpcddp reads format {FORMAT}; "
                "upgrade hpcddp or remove the file, then requeue the job."
            )
        return cls(saved["checkpoints"], saved["fruitless_attempts"])

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"format": FORMAT, **asdict(self)}) + "\n")
        partial.replace(path)

    def look_for_progress(self, out: Path) -> bool:
        found = sorted(p.name for p in out.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", p.name))
        found += [f"{p.name} of {p.stat().st_size} bytes" for p in out.glob(STARTING_LOG_PROBS)]
        progressed = not set(found) <= set(self.checkpoints)
        self.checkpoints = found
        if progressed:
            self.fruitless_attempts = 0
        return progressed


def decide(status: int, suspects: Sequence[str], fruitless_attempts: int) -> tuple[bool, str]:
    """Whether training that ended with `status` gets another attempt, and why."""
    if status == 0:
        return False, "finished"
    if status == EXIT_USAGE:
        return False, "a usage error, which another attempt would repeat"
    if status == EXIT_PARITY and len(suspects) != 1:
        return False, "a parity failure that is not pinned to one host"
    reasons = {EXIT_STOPPED: "stopped on request", EXIT_STALL: "a stall", EXIT_PARITY: "a parity failure"}
    reason = reasons.get(status, "a crash") + (f" on {suspects[0]}" if len(suspects) == 1 else "")
    if fruitless_attempts >= MAX_FRUITLESS_ATTEMPTS:
        return False, f"{reason}; giving up after {fruitless_attempts} attempts in a row with no new checkpoint"
    return True, reason


def launch(words: Sequence[str], status_file: Path, stop_file: Path | None = None) -> int:
    """Run the launcher and return hpcddp's exit status.

    SIGUSR1 and SIGTERM create `stop_file`, which rank 0 watches. Without one, only SIGTERM is passed on.
    """
    received: list[int] = []
    for number in SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    variables = {"HPCDDP_STATUS_FILE": str(status_file), STOP_FILE_VARIABLE: str(stop_file or "")}
    try:
        process = subprocess.Popen(words, env=os.environ | variables)
    except OSError as error:
        raise UsageError(
            f"cannot start {words[0]} ({error.strerror}); put it on PATH, as with --setup 'module load openmpi'."
        ) from None
    failed_at = None
    while process.poll() is None:
        time.sleep(0.1)
        while received:
            arrived = received.pop()
            if stop_file is not None:
                _request_stop(stop_file, process)
            elif arrived == signal.SIGTERM:
                process.terminate()
        if failed_at is None:
            failed_at = time.monotonic() if _read_json(status_file).get("exit_status") else None
        elif time.monotonic() - failed_at > LAUNCHER_GRACE_SECONDS:
            _say(f"{words[0]} is still waiting {LAUNCHER_GRACE_SECONDS:.0f} s after the job ended; killing it")
            process.kill()
            process.wait()
    # A requeue sends SIGTERM to this process and its scontrol calls while there is still a host to exclude.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    status = _read_json(status_file).get("exit_status")
    if status is None:
        # Even 0 is no success: srun can return it for a step that never started.
        _say(f"{words[0]} ended with status {process.returncode}, and rank 0 left no verdict")
        # A usage error on another rank can end the job before rank 0 hears of it.
        return EXIT_USAGE if process.returncode == EXIT_USAGE else EXIT_CRASH
    if status == 0 and process.returncode:
        _say(f"rank 0 finished, but {words[0]} ended with status {process.returncode}")
        return EXIT_CRASH
    return int(status)


def _request_stop(stop_file: Path, launcher: subprocess.Popen[bytes]) -> None:
    try:
        stop_file.touch()
    except OSError as error:
        _say(f"warning: cannot write {stop_file} ({error.strerror}); sending SIGUSR1, which ends a running compiler")
        launcher.send_signal(signal.SIGUSR1)


def find_exclusion(job: str, host: str) -> tuple[str | None, str]:
    """The job's ExcNodeList with `host` added, or None where the job could then never start; and why."""
    row = _slurm("squeue", "-h", "-j", job, "-o", "%P|%N|%x|%n|%f").strip()
    partition, *lists, constraint = row.split("|", 4)
    allocated, excluded, required = (
        _slurm("scontrol", "show", "hostnames", nodes).split() if nodes else [] for nodes in lists
    )
    listing = _slurm("sinfo", "-h", "-N", "-p", partition, "-o", "%N|%n|%T|%G|%f")
    nodes = [line.split("|", 4) for line in listing.splitlines()]
    ours = [node for node in nodes if node[0] in allocated]
    matches = [node for node in ours if host in node[:2]] or [
        node for node in ours if host.partition(".")[0] in (node[0], node[1].partition(".")[0])
    ]
    if len(matches) != 1:
        return None, f"not excluding {host}: it is not the name of one of the job's nodes"
    suspect, _, _, suspect_gres, suspect_features = matches[0]
    if suspect in required:
        return None, f"not excluding {suspect}: --nodelist asks for it"
    needed = set(re.findall(r"[\w.-]+", constraint)) & set(suspect_features.split(",")) - {"(null)"}
    for name, _, state, gres, features in nodes:
        alike = gres == suspect_gres and needed <= set(features.split(","))
        if alike and name not in allocated + excluded and re.fullmatch(USABLE_NODE, state):
            return ",".join([*excluded, suspect]), f"excluding {suspect}"
    return None, f"not excluding {suspect}: partition {partition} has no spare node like it"


def requeue(job: str, suspects: Sequence[str]) -> None:
    """Have Slurm start the job again, without a host that is the only suspect."""
    exclusion = None
    if len(suspects) == 1:
        exclusion, reason = find_exclusion(job, suspects[0])
        _say(reason)
    # Without Incomplete, this would revive a job that was cancelled a moment ago.
    _slurm("scontrol", "requeue", "Incomplete", job)
    if exclusion:
        # Slurm changes this only for a pending job, and starts none until its last attempt has exited.
        _slurm("scontrol", "update", f"JobId={job}", f"ExcNodeList={exclusion}")


def run_folder(words: Sequence[str]) -> Path:
    """Where the launch line trains. A --config file's `out` wins over the script's default, if it is train's own."""
    out = last_value(words, "--out") or ""
    if out == default_out() and not os.path.exists(out):
        out = peek(words, ["out"]).get("out") or out
    return Path(out).expanduser()


def train(job: str, words: Sequence[str], status_file: Path, stop_file: Path, state_file: Path) -> int:
    """Run the job's training, and requeue it where its ending calls for that."""
    # Job ids come round again, so a first attempt does not trust a file that it finds.
    state = State.load(state_file) if int(os.environ.get("SLURM_RESTART_COUNT", "0")) else State()
    # The status file names the folder too, but a killed rank 0 writes none.
    state.look_for_progress(run_folder(words))
    state.save(state_file)

    status = launch(words, status_file, stop_file)
    verdict, out = _read_json(status_file), run_folder(words)
    if verdict.get("exit_status") == 0:
        # Every rank took part in the last check, so a fault while one exits is no reason to train again.
        status = 0
    reported = verdict.get("out")
    result = _read_json(Path(reported, "result.json")) if reported else {}
    suspects = result.get("suspect_hosts", []) if result.get("exit_status") == status else []
    if not state.look_for_progress(Path(reported or out)):
        state.fruitless_attempts += 1
    again, reason = decide(status, suspects, state.fruitless_attempts)
    if not again:
        _say(f"exit status {status}: {reason}")
        state_file.unlink(missing_ok=True)
        return status
    try:
        job_state = _slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").strip()
        if job_state == "RUNNING":
            state.save(state_file)
            _say(f"exit status {status}: {reason}; requeueing")
            requeue(job, suspects)
        else:
            _say(f"exit status {status}: Slurm has ended this attempt itself ({job_state}), so hpcddp does not requeue")
    except (HpcddpError, OSError) as error:
        _say(f"error: {error}. If the job is no longer queued, submit it again with --out {out} --resume.")
    return status


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    try:
        if len(argv) < 2 or argv[0] not in JOB_COMMANDS or "SLURM_JOB_ID" not in os.environ:
            raise UsageError(
                f"requeue takes one of {', '.join(JOB_COMMANDS)} and a launch line, inside a Slurm job; "
                "submit the batch script with sbatch."
            )
        return _attempt(argv[0], argv[1:])
    except HpcddpError as error:
        _say(f"error: {error}")
        return error.exit_status


def _attempt(command: str, words: Sequence[str]) -> int:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        # One task has the array's own id, which to scontrol means all of them.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    status_file = Path.cwd() / f"slurm-{job}.status.json"
    if not os.access(status_file.parent, os.W_OK):
        raise UsageError(f"cannot write to {status_file.parent}, where the job keeps its state; submit from elsewhere.")
    _say(f"job {job}, attempt {int(os.environ.get('SLURM_RESTART_COUNT', '0')) + 1}: {shlex.join(words)}")
    stop_file = Path.cwd() / f"slurm-{job}.stop"
    status_file.unlink(missing_ok=True)
    stop_file.unlink(missing_ok=True)
    try:
        if command == "train":
            return train(job, words, status_file, stop_file, Path.cwd() / f"slurm-{job}.requeue.json")
        try:
            # Otherwise Slurm starts it over after a preemption or a node failure.
            _slurm("scontrol", "update", f"JobId={job}", "Requeue=0")
        except HpcddpError as error:
            _say(f"warning: {error}. Slurm may start this job over if it loses a node.")
        return launch(words, status_file)
    finally:
        status_file.unlink(missing_ok=True)
        stop_file.unlink(missing_ok=True)


def _read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that its writer did not live to finish."""
    try:
        content = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _slurm(*words: str) -> str:
    # A user's SQUEUE_PARTITION, SINFO_FORMAT and the like would change the answer.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise HpcddpError(f"`{shlex.join(words)}` failed: {done.stderr.strip()}")
    return done.stdout


def _say(message: str) -> None:
    print(f"hpcddp: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
