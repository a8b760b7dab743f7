"""A run's verdict as it builds up on every rank, and its way into result.json."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hpcddp.errors import EXIT_PARITY, EXIT_STALL, Finding, HpcddpError
from hpcddp.launch import exits
from hpcddp.launch.failures import Failure
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.launch.mpi import library_name
from hpcddp.runs import folder as runs

# Causes that follow the hardware. The rest would return on any other host.
HOST_FAULTS = (
    "bit_flip",
    "host_differs",
    "wrong_answer",
    "gradient_differs",
    "weights_differ",
    "optimizer_state_differs",
    "corrupt_contribution",
    "unreachable",
    "stuck",
)


class Record:
    def __init__(self, job: Job, backend: str, strategy: str) -> None:
        self.job = job
        self.path: Path | None = None  # known on every rank
        self.folder: runs.RunFolder | None = None  # rank 0's
        self.result = runs.new_result(
            world_size=job.size, nodes=len(job.topology.nodes), backend=backend, strategy=strategy
        )
        self.shown_path = Path()  # as the user wrote it
        self._started = False

    def claim(self, out: str | Path | None, continuing: bool = False, fix: str = "give another --out") -> Path:
        """Take the folder. Nothing in it changes before `start`, so a refused command loses nothing."""

        def take() -> tuple[Path, Path, int]:
            path = Path(out).expanduser() if out is not None else runs.new_folder()
            self.folder = runs.RunFolder(path.absolute(), continuing, fix)
            return path, self.folder.path, self.folder.attempt

        self.shown_path, self.path, self.result["attempt"] = self.job.channel.on_root(take)
        self.job.out, self.job.on_failure = self.path, self.fail
        return self.path

    def start(self, command: str, options: dict[str, Any], workload: dict[str, Any], **details: Any) -> None:
        job = self.job

        def write() -> None:
            if self.folder is not None:
                config = {
                    "command": command,
                    "options": options,
                    "workload": workload,
                    "versions": runs.versions() | ({"mpi": library_name()} if job.channel.name == "mpi" else {}),
                    "launcher": job.launcher.name,
                    "hosts": [job.topology.hosts[ranks[0]] for ranks in job.topology.nodes],
                    "world_size": job.size,
                    "environment": runs.recorded_environment(),
                }
                self.folder.start(config, **details)

        job.channel.on_root(write)
        self._started = True

    def warn(self, finding: Finding) -> None:
        self.result["warnings"].append(asdict(finding))
        log.warning(str(finding))

    def record_findings(self, findings: Sequence[Finding], status: int) -> None:
        """Write the verdict at once, before anything slow such as a snapshot."""
        hosts = list(
            dict.fromkeys(host for finding in findings if finding.code in HOST_FAULTS for host in finding.hosts)
        )
        self.result["findings"] = [asdict(finding) for finding in findings]
        self.result["suspect_hosts"] = hosts if len(hosts) < self.result["nodes"] else []
        self._write(status)

    def clear_findings(self) -> None:
        """The run goes on after all."""
        self.result |= {"status": None, "exit_status": None, "findings": [], "suspect_hosts": []}
        if self.folder is not None:
            self.folder.withdraw_result()

    def _write(self, status: int, word: str | None = None) -> None:
        self.result |= {"status": word or runs.STATUSES.get(status, "error"), "exit_status": status}
        if self.folder is not None and self._started:
            try:
                self.folder.write("result.json", self.result)
            except HpcddpError as error:  # it must not hide the failure that is being recorded
                log.warning(str(error))

    def fail(self, failure: Failure) -> None:
        if self.result["findings"]:
            return self.finish(self.result["exit_status"])
        if failure.status == 0:  # every rank called sys.exit(0)
            return self.finish(0)
        self.result["error"] = {"rank": failure.rank, "host": failure.host, "message": failure.message}
        if not failure.everywhere and failure.status == 1 and self.result["nodes"] > 1:
            self.result["suspect_hosts"] = [failure.host]
        # A script's own exit status may be a number that hpcddp gives a meaning to.
        self.finish(failure.status, "stalled" if failure.stalled else "error")

    def finish(self, status: int, word: str | None = None) -> None:
        if self.result["exit_status"] not in (EXIT_PARITY, EXIT_STALL):
            self._write(status, word)
        folder, self.folder, self.job.on_failure = self.folder, None, None
        if folder is not None:
            exits.write_status(status, self.path)
            try:
                if self._started:
                    folder.note("end", status=self.result["status"], exit_status=status, steps=self.result["steps"])
            except HpcddpError as error:
                log.warning(str(error))
            folder.release()
