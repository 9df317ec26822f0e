"""A report in a real browser."""

import json
import os
import shutil
import subprocess

from lab import need
from reports import Journal, Page, report

HOSTILE = (
    "</title></pre></svg>\"'><img id=planted src=x onerror=document.title='ran'><script>document.title='ran'</script>"
)


def in_chromium(path, profile):
    """The DOM once the page has loaded, and what the browser's console said."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    need(browser, "Chromium")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{what}" for what in quiet), "--enable-logging=stderr"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, f"--user-data-dir={profile}", "--dump-dom", path.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return Page(done.stdout), [line for line in done.stderr.splitlines() if "CONSOLE" in line]


def test_in_a_browser_users_text_stays_text(lab, tmp_path):
    run = Journal(lab, "s.1", script=HOSTILE)
    run.attempt(host=HOSTILE)
    run.progress(1, (0.06, 0.01), metrics={HOSTILE: 1.0})
    run.epoch(1, 1, **{HOSTILE: 1.0, "\ud800\x00": 2.0})
    run.add("notice", message=HOSTILE)
    run.fail(HOSTILE, HOSTILE)
    run.end("failed", message=HOSTILE)
    (lab.home / "sweeps/s").mkdir(parents=True)
    sweep = {
        "format": 1,
        "name": "s",
        "created": 0,
        "project": "/",
        "script": HOSTILE,
        "args": [],
        "seed": 7,
        "sources": {},
    }
    sweep |= {"axes": [{"kind": "env", "name": "V", "values": [HOSTILE]}], "options": {}, "variables": []}
    (lab.home / "sweeps/s/sweep.json").write_text(json.dumps({**sweep, "cores": 1, "demand": [1]}))
    written = report(lab, "s")

    page, console = in_chromium(lab.project / "report.html", tmp_path / "profile")
    assert console == []  # a refused style, script or request would be reported there
    assert page.root.findtext("head/title") == "s - tflaunch report"
    elements = list(page.root.iter())
    assert [element.tag for element in elements] == [element.tag for element in written.root.iter()]
    assert not {"script", "img", "link", "iframe"} & {element.tag for element in elements}
    assert not [key for element in elements for key in element.attrib if key.startswith("on") or key == "src"]
    assert {element.get("href") for element in elements} == {None, "#run-0"}
    for path in (".//pre", ".//p[@class='message']", ".//ul[@class='notices']/li", ".//figcaption"):
        assert HOSTILE in page.texts(path)
    assert page.table("workers")[1][1] == HOSTILE and page.table("sweep")[0][1].startswith(HOSTILE[:70])
    assert page.root.find("head/meta[@http-equiv]").get("content").startswith("default-src 'none';")
