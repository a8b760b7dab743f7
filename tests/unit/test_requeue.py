"""The retry policy, with scripted answers in place of Slurm's commands."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from hpcddp.errors import UsageError
from hpcddp.integrations import requeue
from hpcddp.launch import signals, stop_file

SLURM = """#!/bin/bash
echo "${0##*/} $*" >>calls
case "${0##*/} $*" in
    squeue*%T) echo "${STATE:-RUNNING}" ;;
    squeue*) echo "compute|n1,n2|$EXCLUDED|$REQUIRED|trn1" ;;
    sinfo*) printf '%s\\n' "n1|one|allocated|(null)|trn1,static" "n2|two|allocated|(null)|trn1,static" "$SPARE" ;;
    "scontrol show hostnames"*) tr , '\\n' <<<"$3" ;;
    "scontrol requeue"*) [[ -z $REFUSE ]] || { echo "$REFUSE" >&2; exit 1; } ;;
esac
"""
SPARE = "n3|three|idle~|(null)|trn1,dynamic"
RESTART = "scontrol requeue Incomplete 7"


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    for name in ("scontrol", "squeue", "sinfo"):
        (tmp_path / name).write_text(SLURM)
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")


@pytest.fixture
def attempt(slurm, tmp_path):
    """Run one attempt whose launcher is a shell line. Returns its status, its log and the Slurm commands it ran."""

    def attempt(line, command="train", restarts=0, **variables):
        (tmp_path / "calls").write_text("")
        done = subprocess.run(
            [sys.executable, "-m", requeue.__name__, command, "bash", "-c", line, "-", "--out", "unused", "--out=out"],
            env=os.environ | {"SLURM_RESTART_COUNT": str(restarts), **variables},
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done.returncode, done.stderr, (tmp_path / "calls").read_text().splitlines()

    return attempt


def verdict(status, suspects=()):
    result = json.dumps({"exit_status": status, "suspect_hosts": list(suspects)})
    report = json.dumps({"exit_status": status, "out": os.path.abspath("out")})
    return f"mkdir -p out; echo '{result}' >out/result.json; echo '{report}' >\"$HPCDDP_STATUS_FILE\""


@pytest.mark.parametrize(
    ("status", "suspects", "fruitless", "again"),
    [
        (0, [], 1, False),
        (2, [], 1, False),
        (1, [], 2, True),
        (1, [], 3, False),
        (4, [], 1, True),
        (75, [], 0, True),
        (75, [], 3, False),
        (3, [], 0, False),
        (3, ["a"], 1, True),
        (3, ["a", "b"], 0, False),
    ],
)
def test_policy(status, suspects, fruitless, again):
    assert requeue.decide(status, suspects, fruitless)[0] is again


def test_a_checkpoint_resets_the_count_even_when_rank_0_is_killed(attempt, tmp_path):
    (tmp_path / "out/checkpoints/step-00000010").mkdir(parents=True)
    unfinished, finished = (f"mkdir out/checkpoints/step-00000020{end}; exit 137" for end in (".partial", ""))
    lines = ["exit 1", "exit 1", finished, "exit 1", unfinished, "exit 1"]
    outcomes = [attempt(line, restarts=number) for number, line in enumerate(lines)]

    assert [RESTART in calls for _, _, calls in outcomes] == [True] * 5 + [False]
    assert {status for status, _, _ in outcomes} == {1}
    assert not list(tmp_path.glob("slurm-*"))


@pytest.mark.parametrize(("launcher_status", "status"), [(0, 1), (2, 2), (137, 1)])
def test_without_a_verdict_nothing_is_a_success(attempt, launcher_status, status):
    found, log, calls = attempt(f"exit {launcher_status}")
    assert (found, RESTART in calls) == (status, status == 1)
    assert "rank 0 left no verdict" in log


@pytest.mark.parametrize(("command", "status"), [("run", 1), ("train", 0)])
def test_a_rank_that_fails_after_rank_0_finished(attempt, command, status):
    found, log, calls = attempt(f"{verdict(0)}; exit 9", command=command)
    assert found == status
    assert "ended with status 9" in log
    assert RESTART not in calls


def test_the_suspect_is_excluded_once_the_job_is_pending(attempt):
    status, _, calls = attempt(verdict(3, ["two.cluster.internal"]), SPARE=SPARE, EXCLUDED="n9")
    assert status == 3
    assert calls[-2:] == [RESTART, "scontrol update JobId=7 ExcNodeList=n9,n2"]


@pytest.mark.parametrize(
    ("host", "variables", "reason"),
    [
        ("one", {"SPARE": SPARE.replace("idle~", "drained")}, "no spare"),
        ("one", {"SPARE": SPARE.replace("idle~", "idle*")}, "no spare"),
        ("one", {"SPARE": SPARE.replace("trn1", "c5")}, "no spare"),
        ("one", {"SPARE": SPARE, "EXCLUDED": "n3"}, "no spare"),
        ("one", {"SPARE": SPARE, "REQUIRED": "n1"}, "--nodelist"),
        ("three", {"SPARE": SPARE}, "not the name of one of the job's nodes"),
    ],
)
def test_no_exclusion_that_would_strand_the_job(slurm, monkeypatch, host, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    exclusion, why = requeue.find_exclusion("7", host)
    assert exclusion is None
    assert reason in why


@pytest.mark.parametrize("state", ["CANCELLED", "COMPLETING", "PENDING"])
def test_an_attempt_that_slurm_ended_is_left_to_slurm(attempt, state):
    status, _, calls = attempt(verdict(75), STATE=state)
    assert status == 75
    assert RESTART not in calls


def test_a_refused_requeue_says_how_to_go_on(attempt):
    status, log, _ = attempt(verdict(75), REFUSE="Requested operation is presently disabled")
    assert status == 75
    assert "presently disabled" in log and "--out out --resume" in log


def test_only_its_own_task_of_an_array_is_requeued(attempt):
    assert f"{RESTART}_2" in attempt(verdict(75), SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="2")[2]


@pytest.mark.parametrize(
    ("command", "sent", "arrives"),
    [("train", "USR1", "file"), ("train", "TERM", "file"), ("run", "USR1", ""), ("doctor", "TERM", "TERM")],
)
def test_signals(attempt, tmp_path, command, sent, arrives):
    traps = "; ".join(f"trap 'printf {name} >>got' {name}" for name in ("USR1", "TERM"))
    look = "[[ -e $HPCDDP_STOP_FILE ]] && printf file >>got"
    _, _, calls = attempt(f": >got; {traps}; kill -{sent} $PPID; sleep 0.7; {look}; {verdict(1)}", command=command)
    assert (tmp_path / "got").read_text() == arrives
    assert not (tmp_path / "slurm-7.stop").exists()
    assert (RESTART in calls) == (command == "train")


def test_an_earlier_attempts_stop_request_is_forgotten(attempt, tmp_path):
    (tmp_path / "slurm-7.stop").touch()
    assert attempt(f"[[ -e $HPCDDP_STOP_FILE ]] || {{ {verdict(0)}; }}", restarts=1)[0] == 0


def test_the_stop_file_becomes_a_stop_request(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "requested", threading.Event())
    monkeypatch.setenv("HPCDDP_STOP_FILE", str(tmp_path / "stop"))
    stop_file.watch()
    assert not signals.requested.wait(0.05)
    (tmp_path / "stop").touch()
    assert signals.requested.wait(30)


def test_a_launcher_that_outlives_a_failed_job_is_killed(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(requeue, "SIGNALS", ())  # this process's handlers stay as they are
    monkeypatch.setattr(requeue, "LAUNCHER_GRACE_SECONDS", 0.2)
    words = ["bash", "-c", f"{verdict(4)}; echo $$ >pid; exec sleep 1000"]
    assert requeue.launch(words, tmp_path / "status.json") == 4
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)


def test_a_missing_launcher_is_a_usage_error(tmp_path, monkeypatch):
    monkeypatch.setattr(requeue, "SIGNALS", ())
    with pytest.raises(UsageError, match="put it on PATH"):
        requeue.launch([str(tmp_path / "mpirun")], tmp_path / "status.json")


def test_state_of_a_newer_format_is_refused_on_a_restart_only(attempt, tmp_path):
    (tmp_path / "slurm-7.requeue.json").write_text('{"format": 2}')
    status, log, _ = attempt(verdict(0), restarts=1)
    assert status == 2
    assert "format 2" in log
    assert attempt(verdict(0))[0] == 0


def test_an_attempt_in_which_the_starting_model_read_further_is_progress(tmp_path):
    state, stored = requeue.State(), tmp_path / "starting-log-probs.bin"
    found = []
    for entries in 1, 1, 2:
        stored.write_bytes(bytes(16 * entries))
        found.append(state.look_for_progress(tmp_path))
    assert found == [True, False, True]
