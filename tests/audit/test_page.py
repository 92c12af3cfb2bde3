"""The HTML report, driven in Chromium by a script that is appended to it."""

import html
import json
import os
import re

import pytest

from audit import samples
from support.tools import need, podcred, run

DRIVER = """
<script>
(async () => {
  const one = (selector) => document.querySelector(selector);
  const texts = (selector) => [...document.querySelectorAll(selector)].map((e) => e.textContent);
  const callers = (id) =>
    [...document.querySelectorAll(`#${id} td:first-child`)].map((cell) => cell.firstChild.data);
  const state = () =>
    ({ totals: texts("#totals dd"), usage: callers("usage"), refusals: callers("refusals") });
  const set = (selector, value) => {
    one(selector).value = value;
    one(selector).dispatchEvent(new Event("input", { bubbles: true }));
  };
  const point = (selector, type) =>
    one(selector).dispatchEvent(new PointerEvent(type, { bubbles: true }));
  const clear = async () => {
    one("[type=reset]").click();
    await new Promise((resume) => setTimeout(resume, 10));
  };
  const seen = {};
  try { %s } catch (error) { seen.error = String(error); }
  document.body.innerHTML = "<pre id=seen></pre>";
  one("#seen").textContent = JSON.stringify(seen);
})();
</script>
"""


@pytest.fixture
def drive(tmp_path):
    def drive(log, steps):
        page = podcred("audit", "report", log, "-f", "-", "-o", "html", stdin=samples.MANIFESTS)
        path = tmp_path / "report.html"
        path.write_text(page.stdout + DRIVER % steps)
        dom = run(
            need("chromium"),
            *["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"],
            *["--disable-background-networking", "--disable-component-update"],
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            f"--user-data-dir={tmp_path / 'profile'}",
            "--virtual-time-budget=5000",
            "--dump-dom",
            path.as_uri(),
        ).stdout
        return json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom)[1]))

    return drive


def test_filters_and_timeline(drive):
    seen = drive(
        samples.LOG,
        """
        seen.start = state();
        seen.unused = texts("#unused td:nth-child(2)");
        set("#search", "PAYMENTS api"); seen.searched = state(); await clear();
        set("#account", "333333333333"); seen.account = state(); await clear();
        one("#causes button:last-child").click(); seen.cause = state(); await clear();
        point("#use-bars > :first-child", "pointerdown");
        point("#use-bars > :first-child", "pointerup");
        seen.firstMinute = state(); await clear();
        seen.cleared = state();
        one("#usage th[aria-sort] button").click(); seen.reversed = state().usage;
        """,
    )
    both = ["payments/api", "team-data/etl"]
    start = {"totals": ["2", "2", "2", "43", "253"], "usage": both}
    start["refusals"] = ["10.0.4.99", "shop/web"]
    assert seen == {
        "start": start,
        "unused": ["retired/api", "shop/web"],
        "searched": {"totals": ["1", "1", "1", "42", "0"], "usage": both[:1], "refusals": []},
        "account": {"totals": ["1", "1", "1", "1", "0"], "usage": both[1:], "refusals": []},
        "cause": {"totals": ["2", "2", "2", "43", "3"], "usage": both, "refusals": ["shop/web"]},
        "firstMinute": {
            "totals": ["2", "2", "2", "2", "1"],
            "usage": both,
            "refusals": ["shop/web"],
        },
        "cleared": start,
        "reversed": both[::-1],
    }


def test_names_and_messages_stay_text(drive, tmp_path):
    seen = drive(
        samples.hostile_log(tmp_path / "hostile.log"),
        """
        await clear();
        seen.title = document.title;
        seen.outside = document.querySelectorAll("img, [src], a[href]").length;
        seen.message = texts("#refusals td:nth-child(2) small")[1];
        """,
    )
    assert seen == {"title": "podcred audit report", "outside": 0, "message": samples.HOSTILE}
