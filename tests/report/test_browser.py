"""The page as Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from selfsup.reports.content import ClassChart, Embedding, RunContent, Sample
from selfsup.reports.page import render
from selfsup.tasks.results import Example

HOSTILE = "\"'></title></svg><script>document.title=1</script><b id=planted>&amp; 猫" + "x" * 90

# The report allows no script, so a frame around it does the measuring.
FRAME = """<!doctype html><iframe width=1200 srcdoc="{0}"></iframe>
<iframe width=360 srcdoc="{0}"></iframe><pre id=out></pre><script>
onload = () => out.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(f => {{
  const page = f.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(details => details.open = true);
  const box = all(".box")[0].getBoundingClientRect();
  const frame = all(".frame img")[0].getBoundingClientRect();
  return {{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    planted: all("script, #planted").length,
    broken: all("img").filter(image => !image.naturalWidth).length,
    lines: all(".grid figure:first-child polyline").map(n => n.getBoundingClientRect().width),
    box: [(box.left - frame.left) / frame.width, (box.bottom - frame.top) / frame.height],
    alt: all(".query img")[0].alt,
    text: page.body.innerText,
  }};
}}));
</script>"""


def content(name, label, lr):
    rng = np.random.default_rng(0)
    samples = [Sample(HOSTILE, rng.integers(0, 255, (20, 40, 3), np.uint8), label)] * 8
    scores = {"val/knn_top1": 10, "train/loss": 3, f"val/{HOSTILE}": 1}
    return RunContent(
        name,
        [{"epoch": n, "iter": 5 * n, **{k: v * n for k, v in scores.items()}} for n in range(4)],
        {"model": {"type": HOSTILE}, "optim": {"lr": lr}},
        {"seconds": {"training": 70, HOSTILE: 5}},
        views=[samples[0].pixels],
        samples=samples,
        embeddings=[Embedding("After", rng.integers(8, size=(3, 5)), rng.random((8, 2)))],
        class_scores=ClassChart("kNN.", 100, {f"{n}{HOSTILE}": n for n in range(60)}),
        predictions=[
            Example(HOSTILE, samples[0].pixels, np.array([[10, 2, 30, 15]]), np.ones(1), [HOSTILE])
        ],
        notes=[HOSTILE, "not UTF-8: \udcff"],
    )


def test_wide_and_narrow(tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if browser is None:
        pytest.skip("needs Chromium")
    page = render([content(HOSTILE, HOSTILE, 0.125), content("other", None, 0.375)])
    assert not re.search(r'(src|href)="(?!data:)|url\(|@import', page)
    (tmp_path / "frame.html").write_text(FRAME.format(html.escape(page)), "utf-8-sig")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}"] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    frames = json.loads(html.unescape(re.search('<pre id="out">(.*?)</pre>', dom, re.S)[1]))
    assert len(frames) == 2
    for seen in frames:
        assert (seen["overflow"], seen["planted"], seen["broken"]) == (0, 0, 0)
        assert len(seen["lines"]) == 2 and min(seen["lines"]) > 150
        assert seen["box"] == pytest.approx([0.25, 0.75], abs=0.01)
        assert seen["alt"] == f"{HOSTILE}: {HOSTILE}"
        assert all(text in seen["text"] for text in (HOSTILE, "Cannot tell", "optim.lr", "0.375"))
