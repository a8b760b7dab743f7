import json
from html.parser import HTMLParser

import numpy as np
import pytest

from hpcddp.cli import main
from hpcddp.report.folder import read_run
from tests.unit.run_files import model, write_run, write_snapshot

PASSED = {"status": "passed", "steps": 2, "tensors": 5, "bytes": 300}
FINDING = {
    "check": "replicas",
    "code": "corrupted_state",
    "step": 20,
    "ranks": [2],
    "hosts": ["node1"],
    "tensors": ["w"],
    "evidence": "one bit",
    "cause": "a cause",
    "advice": "some advice",
}
FAILED = {"status": "parity_failed", "world_size": 4, "findings": [FINDING]}


class Page(HTMLParser):
    """A run's report as a browser would parse it."""

    def __init__(self, folder):
        super().__init__()
        assert main(["report", str(folder)]) == 0
        self.source = (folder / "report.html").read_text(encoding="utf-8")
        self.elements, self.texts = [], []
        self.feed(self.source)
        self.text = "\n".join(text for _, text in self.texts)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append((self.lasttag, data))

    def said(self, tag):
        return [text for within, text in self.texts if within == tag]


def metrics(count):
    return [
        {"step": s, "loss": 1 / s, "samples_per_second": 90, "peak_memory_bytes": 2**28} for s in range(1, count + 1)
    ]


@pytest.mark.parametrize(
    ("result", "headline"),
    [
        ({"status": "ok", "checks": {"replicas": PASSED}}, "Parity passed"),
        ({"status": "ok", "checks": {"replicas": PASSED}, "warnings": [FINDING]}, "Parity passed, with warnings"),
        ({"status": "ok", "checks": {"replicas": {"status": "off"}, "finite": PASSED}}, "Finished, not verified"),
        (FAILED, "Parity failed"),
        ({"status": "stalled", "findings": [FINDING | {"check": "stall", "tensors": []}]}, "Stalled"),
        ({"status": "stopped", "checkpoint": 20}, "Stopped on request"),
        ({"status": "error", "error": {"rank": 1, "host": "a", "message": "boom"}}, "Ended with an error"),
    ],
)
def test_verdict(tmp_path, result, headline):
    assert Page(write_run(tmp_path, result=result)).said("h1") == [headline]


def test_findings_come_before_curves(tmp_path):
    ranks = {"hosts": ["a", "a"], "step_seconds": [1, 1]}
    page = Page(write_run(tmp_path, result=FAILED | {"checks": {"finite": PASSED}}, metrics=metrics(20), ranks=ranks))
    assert page.said("h2") == ["Findings", "Divergence", "Checks", "Training", "By rank"]
    assert {"one bit", "a cause", "some advice"} <= set(page.said("dd"))
    assert {"finding at step 20", "rank 2: named by a finding"} <= set(page.said("title"))


def test_a_run_that_is_still_going(tmp_path):
    write_run(tmp_path, config={"world_size": 2})
    assert "No metrics were logged" in Page(tmp_path).text
    (tmp_path / "metrics.jsonl").write_text('{"step": 10, "loss": 0.5}\n{"step": 20, "lo')
    page = Page(tmp_path)
    assert page.said("h1") == ["No verdict yet"]
    assert "last: 0.5" in page.text and "unreadable" not in page.text


def test_damage_is_said_on_the_page(tmp_path):
    write_run(tmp_path, result={"status": "stalled", "findings": ["text"], "checks": {"finite": None}})
    (tmp_path / "config.json").write_text('{"options": ')
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1, "loss": 1}\n\0\xff\n{"loss": 2}\n')
    (tmp_path / "parity").mkdir()
    (tmp_path / "parity/step-00000001.h5").write_text("text")
    text = Page(tmp_path).text
    for notice in ("config.json is not a complete", "`findings` does not", "2 unreadable lines", "not an HDF5 file"):
        assert notice in text


def test_replayed_steps_replace_the_first_attempt(tmp_path):
    lines = [{"step": step, "loss": loss} for step, loss in ((10, 5), (20, 4), (30, 99), (20, 3))]
    assert [line["loss"] for line in read_run(write_run(tmp_path, metrics=lines)).metrics] == [5, 3]


@pytest.mark.parametrize("losses", [[0], [None], [1, None, 2], [-3, -3], [1e-320, 0], [1e-9, 1e38], [1, 1 + 1e-15]])
def test_any_losses_stay_inside_the_plot(tmp_path, losses):
    page = Page(write_run(tmp_path, metrics=[{"step": s, "loss": loss} for s, loss in enumerate(losses, 1)]))
    heights = [float(attrs["cy"]) for tag, attrs in page.elements if tag == "circle"]
    assert len(heights) == len(losses) - losses.count(None) and all(10 <= y <= 186 for y in heights)
    assert ("not finite" in page.said("title")) == (None in losses)


def test_a_long_run_makes_a_small_page_and_keeps_its_spike(tmp_path):
    lines = [{"step": step, "loss": 50 if step == 54321 else 1} for step in range(1, 100_001)]
    page = Page(write_run(tmp_path, metrics=lines))
    band = next(attrs["points"] for tag, attrs in page.elements if tag == "polygon")
    assert len(page.source) < 50_000
    assert min(float(point.split(",")[1]) for point in band.split()) < 30


@pytest.mark.parametrize("size", [64, 1024])
def test_one_rank_of_many_stands_out(tmp_path, size):
    held, compute = [model()] * size, [0.1] * size
    held[37], held[50], compute[41] = model(weights__b=np.float32([1])), model(grads__b=np.float32([np.nan])), 0.2
    hosts = [f"node{rank // 32}" for rank in range(size)]
    write_snapshot(tmp_path / "parity/step-00000020.h5", held, per_host=32)
    page = Page(write_run(tmp_path, result=FAILED, ranks={"hosts": hosts, "compute_seconds": compute}))
    assert {
        "rank 37 on node1: differs from the majority",
        "rank 50 on node1: NaN or infinite",
        "rank 41 on node1: forward and backward 200 ms",
    } <= set(page.said("title"))
    assert "over 1.25 times the median: rank 41 on node1" in page.text
    assert min(float(attrs["width"]) for tag, attrs in page.elements if tag == "rect") > 3


def test_tensors_that_fail_alike_share_a_row(tmp_path):
    held = [{f"weights/{n}": np.float32([rank]) for n in range(100)} for rank in range(2)]
    write_snapshot(tmp_path / "parity/step-00000020.h5", held, keep=([], []))
    page = Page(tmp_path)
    assert "weights/0 +99" in page.text and "rank 1 on node0: no majority: the others" in page.said("title")


def test_local_tensors_and_masks_draw_no_map(tmp_path):
    held = [model(buffers__mean=np.float32([rank]), buffers__mask=np.float32([-np.inf])) for rank in range(2)]
    write_snapshot(tmp_path / "parity/step-00000020.h5", held, local=["buffers/mean"])
    assert "Divergence" not in Page(tmp_path).said("h2")


def test_users_text_stays_text(tmp_path):
    text = '"><u x=1>&lt;'
    finding = FINDING | {"hosts": [text], "tensors": [text], "evidence": text, "code": text, "cause": "\udcff"}
    folder = write_run(
        tmp_path / text,
        config={"options": {text: text}, text: {"a": 1}},
        result=FAILED | {"findings": [finding], "error": {"message": text}, "checks": {text: {"note": text}}},
        ranks={"hosts": [text], "step_seconds": [1]},
        metrics=[{"step": 1, "eval": {text: 1}}],
    )
    write_snapshot(folder / "parity/step-00000020.h5", [{f"weights/{text}": np.float32([r])} for r in range(2)])
    page = Page(folder)
    assert text in page.said("pre") and f"weights/{text}" in page.text
    assert not {"u", "script"} & {tag for tag, _ in page.elements}
    assert not {"src", "href"} & {name for _, attrs in page.elements for name in attrs}


def test_out_and_refusals(tmp_path, capsys):
    run = write_run(tmp_path / "run", config={})
    assert main(["report", str(run), "--out", str(tmp_path / "page.html")]) == 0
    assert (tmp_path / "page.html").exists() and not (run / "report.html").exists()

    def refusal(*words):
        assert main(["report", *map(str, words)]) == 2
        return capsys.readouterr().err

    assert "does not exist" in refusal(tmp_path / "absent")
    assert f"such as {run}" in refusal(tmp_path)
    assert "cannot write" in refusal(run, "--out", tmp_path / "absent/page.html")
    (run / "result.json").write_text(json.dumps({"format": 2}))
    assert "upgrade hpcddp" in refusal(run)
