import csv
import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import tracestore as ts
from tests.stats.examples import autoregressive, write
from tests.support import run_python
from tracestore.cli.main import main

ODD = ["x[bold]", "=1+1", "<script>document.title='run'+'ning'</script>", "\x1b[2J$\\bad{"]


@pytest.fixture
def run(tmp_path):
    rng = np.random.default_rng(0)
    posterior = {name: rng.normal(size=(4, 1000)) for name in ODD[:2]}
    posterior |= {name: autoregressive(rng, (4, 1000, 2), 0.995) for name in ODD[2:]}
    stats = {"energy": rng.normal(size=(4, 1000)), "diverging": rng.random((4, 1000)) < 0.01}
    write(tmp_path / "run", posterior, stats, attrs={ODD[2]: ODD[2]})
    return tmp_path / "run"


@pytest.fixture
def call(capsys):
    def called(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        assert "\x1b" not in printed.out + printed.err
        return printed.out if status < 2 else printed.err

    return called


def test_info_and_ls(run, tmp_path, call):
    shown = call("info", run)
    assert "x[bold]" in shown and "finished" in shown and "4 × 1000 × 2" in shown
    found = json.loads(call("info", run, "--json"))
    assert (found["draws"], found["parameters"], found["variables"][0]["name"]) == (
        [1000] * 4,
        6,
        ODD[0],
    )
    call("archive", run, tmp_path / "old/run.zip")
    shutil.make_archive(tmp_path / "other", "zip", tmp_path / "old")
    with ts.ZarrTrace(tmp_path / "live", draws=9).writer() as writer:
        writer.append({"x": 1.0})
        writer.commit()
        listed = {
            (each["kind"], each["status"]) for each in json.loads(call("ls", tmp_path, "--json"))
        }
    assert listed == {("run", "running"), ("run", "finished"), ("archive", "finished")}
    assert re.search(r"live +run +stopped +1 +1 of 9", call("ls", tmp_path))


def test_heavy_libraries_wait_until_they_are_needed(run):
    code = """
    import sys, tracestore
    from tracestore.cli.main import main
    tracestore.ZarrTrace("x")
    main(["info", sys.argv[1]])
    assert not {"jax", "numba", "arviz", "arviz_base", "pymc", "obstore"} & sys.modules.keys()
    """
    assert "finished" in run_python(code, run)


def test_summary_and_diagnose(run, call):
    assert len(call("summary", run).splitlines()) == 7
    (row,) = json.loads(call("summary", run, "--json", "--var", ODD[0], "--chains", 0))
    assert row["mean"] == pytest.approx(float(ts.open(run).posterior[ODD[0]][0].mean()))
    assert row["r_hat"] is None
    assert [row[0] for row in csv.reader(io.StringIO(call("summary", run, "--csv")))][1:3] == [
        "x[bold]",
        "'=1+1",
    ]
    assert "R-hat is above" in call("diagnose", run, status=1)
    assert json.loads(call("diagnose", run, "--json", status=1))["ok"] is False
    assert "no variable 'nope'" in call("summary", run, "--var", "nope", status=2)


def test_keeping_and_repairing(run, tmp_path, call):
    call("archive", run, tmp_path / "a.zip", "--thin", 10, "--var", ODD[0])
    assert "--overwrite" in call("archive", run, tmp_path / "a.zip", status=2)
    assert "4 chains x 100 draws" in call("restore", tmp_path / "a.zip", tmp_path / "b")
    call("export", tmp_path / "b", tmp_path / "b.nc")
    assert "1 parameter" in call("convert", tmp_path / "b.nc", tmp_path / "c")
    assert json.loads(call("verify", run, "--json"))["ok"]
    next(run.glob("sample_stats/energy/c.*")).unlink()
    assert "'energy', chains 0 to 3, draws 0 to 999" in call("verify", run, status=1)
    assert "Drop draws 0 to 999" in call("repair", run, "--dry-run", status=1)
    assert "--yes" in call("repair", run, status=2)
    call("repair", run, "--yes")
    call("verify", run)
    assert call("info", tmp_path / "absent", status=2).startswith("error: There is no run")


def test_every_command_has_help(capsys):
    names = "info ls summary diagnose watch verify repair archive restore convert export report"
    for name in names.split():
        with pytest.raises(SystemExit, match="0"):
            main([name, "--help"])
        assert f"usage: tracestore {name}" in capsys.readouterr().out


def test_watch_follows_a_job_on_a_terminal_and_as_json(tmp_path):
    command = [sys.executable, "-m", "tracestore", "watch", tmp_path, "--interval", "0.1"]
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    rng, screen, deadline = np.random.default_rng(0), b"", time.monotonic() + 200

    def shown():
        try:
            return os.read(ours, 2**16)
        except BlockingIOError:
            return b""

    with ts.ZarrTrace(tmp_path, chains=2).writer(range(2)) as writer:
        watcher = subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"})
        while b"Draws a second" not in screen and time.monotonic() < deadline:
            writer.extend({"x": rng.normal(size=(2, 5))}, {"diverging": np.ones((2, 5), bool)})
            writer.commit()
            time.sleep(0.1)
            screen += shown()
    while watcher.poll() is None and time.monotonic() < deadline:
        screen += shown()
        time.sleep(0.01)
    assert watcher.wait(1) == 0
    while rest := shown():
        screen += rest
    for expected in (
        b"running",
        b"finished",
        b"R-hat up to",
        f"Divergences: {2 * writer.n_draws:,}".encode(),
    ):
        assert expected in screen
    view = json.loads(subprocess.check_output([*command, "--json", "--once"]))
    assert (view["status"], view["chains"][0]["draws"]) == ("finished", writer.n_draws)


def test_the_report_renders_in_a_browser_and_runs_nothing(run, tmp_path, call):
    call("report", run, "-o", tmp_path / "report.html")
    if not (shutil.which("chromium") or os.environ.get("CI")):
        pytest.skip("Chromium is not installed")
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile"]
    browser += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    page = (tmp_path / "report.html").as_uri()
    document = subprocess.run(
        [*browser, "--dump-dom", page], capture_output=True, text=True, timeout=120
    ).stdout
    assert (
        "<script" not in document
        and "&lt;script&gt;" in document
        and "<title>run</title>" in document
    )
    assert document.count("<img") == 8 and "problems found" in document
    assert not re.search(r'(src|href)="(?!data:)', document)
    picture = [f"--screenshot={tmp_path}/page.png", "--window-size=1000,2000"]
    subprocess.run([*browser, *picture, page], capture_output=True, check=True, timeout=120)
    from matplotlib.image import imread

    first_chain = (
        np.abs(imread(tmp_path / "page.png")[..., :3] - [0.12, 0.47, 0.71]).sum(axis=-1) < 0.4
    )
    assert first_chain.sum() > 1000  # the figures were drawn


def test_the_report_of_a_million_parameters_is_small(tmp_path, call):
    draws = np.random.default_rng(0).standard_normal((2, 8, 1000, 1000), np.float32)
    write(tmp_path / "run", {"w": draws})
    call("report", tmp_path / "run", "-o", tmp_path / "report.html")
    assert "1,000,000 parameters" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "report.html").stat().st_size < 5e6


def test_a_trace_describes_itself(run, tmp_path):
    assert repr(ts.ZarrTrace(tmp_path / "new")).endswith("not started>")
    assert "finished, 4 chains x 1,000 draws, 6 parameters" in repr(ts.ZarrTrace(run))
    notebook = ts.ZarrTrace(run)._repr_html_()
    assert "&lt;script&gt;" in notebook and "<script" not in notebook
