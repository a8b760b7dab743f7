"""The typed result, and its one writer."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from hpcddp.errors import EXIT_STALL, Finding
from hpcddp.record import Record
from tests.launching import ROOT


def new_record():
    return Record(SimpleNamespace(size=2, topology=SimpleNamespace(nodes=[[0, 1]])), "cpu", "zero1")


def test_the_json_is_the_released_one_key_for_key():
    record = new_record()
    for name, tensors, size in (("replicas", 28, 3152), ("finite", 51, 4984)):
        record.enable_check(name, "right")
        for _ in range(4):
            record.count_pass(name, tensors, size)
    record.set_steps(4)
    record.set_verified(4, 17)
    record.set_checkpoint(4)
    record.finish(0)
    released = (ROOT / "tests/released/format-1/result.json").read_text()
    assert json.dumps(record.result.to_dict(), indent=2) + "\n" == released


def test_what_a_user_holds_of_a_watchs_result_stays_up_to_date():
    record = new_record()
    record.enable_check("finite", "right")
    live = record.live_result()
    finite, transient = live["checks"]["finite"], live["transient"]
    record.count_pass("finite", 3, 12)
    record.add_transient(Finding("replicas", "bit_flip", 1, [0], ["a"], [], "", "", ""))
    assert finite == {"status": "passed", "steps": 1, "tensors": 3, "bytes": 12}
    assert [finding["code"] for finding in transient] == ["bit_flip"]
    assert live == record.result.to_dict()


def test_a_watchdogs_verdict_survives_the_main_threads_writes():
    record = new_record()
    stall = Finding("stall", "stuck", 1, [0], ["a"], [], "", "", "")

    def count():
        for _ in range(1000):
            record.count_pass("finite", 1, 4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            pool.submit(count)
            pool.submit(count)
            record.record_findings([stall], EXIT_STALL)
    finally:
        sys.setswitchinterval(interval)
    record.finish(0)
    assert record.result.checks["finite"].steps == 2000
    assert (record.result.status, record.result.findings) == ("stalled", (stall,))
