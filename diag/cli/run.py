"""`diag run`."""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from diag.cli.terminal import BAD_INPUT, Commands, say, show
from diag.errors import DiagError
from diag.launch import Program, die_of_interrupt, exit_status
from diag.options import add_exit_option, add_recording_options, prepare, status_for_findings
from diag.recorded import Recorded
from diag.report.text import harmless

if TYPE_CHECKING:
    from diag.notebook.headless import Notebook


def add_command(commands: Commands) -> None:
    run = commands.add_parser("run", help="record a program and report on it")
    run.usage = "diag run [options] (SCRIPT | NOTEBOOK | -m MODULE) [ARGS...]"
    add_recording_options(run)
    add_exit_option(run)
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="everything after it is the script's")
    run.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    words = [*options.module, *options.script] if is_module else options.script[options.script[:1] == ["--"] :]
    if not words:
        raise DiagError("name a script, or a module after -m (see diag run --help)")
    inputs = [word for argument in words for word in (argument, argument.partition("=")[2]) if os.path.exists(word)]
    recording, reports = prepare(options, inputs, ["-m", *words] if is_module else words)
    program = Program(words[0], words[1:], is_module=True) if is_module else _program(words, recording)
    program.check()
    recording.keep()  # it must outlast the program's exit handlers, and a crash
    if options.output is None:
        say(f"diag: recording to {recording.path}")

    def report_early() -> None:
        with contextlib.suppress(DiagError):
            show(recording, reports, sys.__stderr__)
        say(f"diag: the trace is in {recording.path}")

    pid = os.getpid()
    failure = program.run(recording.start(report_early).recorder.compile_script)
    status = exit_status(failure)
    if os.getpid() != pid:
        return status  # a forked child that ran to the program's end
    unraised = recording.stop(failure)
    status = status or int(unraised is not None)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()  # so that the report comes after the program's own output

    try:
        show(recording, reports, sys.__stderr__)
    except DiagError as error:
        say(f"diag: {harmless(str(error))}; the trace is in {recording.path}")
        return status or BAD_INPUT
    if options.output is None and recording.summary().complete:
        recording.discard()
    else:
        say(f"diag: the trace is in {recording.path}")
    if recording.memray_capture is not None:
        say(f"diag: memray's capture is in {recording.memray_capture}")
    if isinstance(failure, KeyboardInterrupt):
        die_of_interrupt()
    return status or status_for_findings(options, recording)


def _program(words: list[str], recording: Recorded) -> "Program | Notebook":
    if not words[0].lower().endswith(".ipynb"):
        return Program(words[0], words[1:])
    from diag.notebook.headless import Notebook  # IPython is slow to import

    return Notebook(words[0], words[1:], recording)
