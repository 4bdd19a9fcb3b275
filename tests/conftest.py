"""Ways to record a program and get its findings."""

import gc
import json
import os
import re
import subprocess
import sys
import textwrap

import pytest
from forked import TIMEOUT_S, Ran
from support import faults

import diag

# The tests run side by side, and idle OpenMP threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test that is marked `alone` in a new interpreter, where no earlier test has shaped the heap."""
    if not pyfuncitem.get_closest_marker("alone") or os.environ.get("DIAG_TEST_ALONE"):
        return None
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env={**environment, "DIAG_TEST_ALONE": "1"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed" in done.stdout
    return True


@pytest.fixture(autouse=True)
def fresh_heap():
    """Hides what earlier tests left from the walks over the heap, which would take longer with each library imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def python(tmp_path):
    """Runs the interpreter in the test's folder."""

    def run(*arguments, stdin="", env=None):
        command = [sys.executable, *map(str, arguments)]
        environment = {**os.environ, "TMPDIR": str(tmp_path), **(env or {})}
        return subprocess.run(
            command, cwd=tmp_path, input=stdin, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S
        )

    return run


@pytest.fixture
def write_script(tmp_path):
    def write(source, name="program.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    return write


@pytest.fixture
def diag_run(python, write_script, tmp_path):
    """Runs source text, or the script at a path, under `diag run` in a new process."""

    def run(program, *flags, env=None):
        script = write_script(program) if isinstance(program, str) else program
        report = tmp_path / "findings.json"
        report.unlink(missing_ok=True)
        done = python("-m", "diag", "run", *flags, "--json", report, script, env=env)
        return Ran(
            done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else None
        )

    return run


@pytest.fixture
def empty_recording(diag_run, tmp_path):
    """From a process of its own: in this one, a recording takes in the arrays that libraries keep."""
    diag_run("pass", "-o", "empty.diag")
    return diag.load(tmp_path / "empty.diag")


@pytest.fixture
def record_script(write_script, tmp_path, request, monkeypatch):
    """Records source text as an imported module of the user's, in this process, which saves importing torch again."""
    names = []
    # Other tests' modules count as the user's code, and some lead a holder search to every test's parameters.
    for other in [name for name in sys.modules if re.fullmatch(r"tests\.(\w+\.)*test_\w+", name)]:
        if other != request.module.__name__:
            monkeypatch.delitem(sys.modules, other)

    def record(source, **options):
        names.append(name := f"program_{len(names)}")
        write_script(source, f"{name}.py")
        sys.path.insert(0, str(tmp_path))
        sys.path_importer_cache.pop(str(tmp_path), None)
        try:
            with diag.record(**options) as recording:
                __import__(name)
        finally:
            sys.path.remove(str(tmp_path))
            sys.modules.pop(name, None)
        assert not faults(recording._results.summary().gaps)
        return recording

    return record
