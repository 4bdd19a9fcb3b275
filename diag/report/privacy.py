"""Takes out of a report what should not leave the machine."""

import contextlib
import getpass
import os
import re
import socket
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import msgspec

from diag.analysis.findings import FindingSite
from diag.trace.events import Begin, Site

_Value = TypeVar("_Value")
_NUMBERS = (int, float)
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_KEY = re.compile(rf"""\[[^][\'"]*(?:{_STRING}[^][\'"]*)+\]""")
_PATH = re.compile(r"""(?<![^\s'"(\[])(?:[^\s'"(\[]*[/\\][^\s'")\],:]+|[\w.-]+\.py\b)""")
_CELL = re.compile(r"In\[\d+\]|<\w+>")


def for_strangers(value: _Value, *, redact: bool) -> _Value:
    """A copy of a summary or a timeline with every string rewritten, so that no later field can be forgotten."""
    censor = _Censor()
    copied: _Value = censor.copy(value)
    return _Redactor(censor.files).copy(copied) if redact else copied


class _Rewriter:
    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def rewrite(self, words: str) -> str:
        raise NotImplementedError

    def special(self, record: object) -> dict[str, object]:
        """The fields of a record that get other treatment than `rewrite`."""
        raise NotImplementedError

    def copy(self, value: Any) -> Any:
        if value is None or isinstance(value, _NUMBERS):
            return value
        if isinstance(value, str):
            return self._known[value] if value in self._known else self._known.setdefault(value, self.rewrite(value))
        if isinstance(value, list | tuple):
            return type(value)(map(self.copy, value))
        if isinstance(value, dict):
            return {self.copy(key): self.copy(item) for key, item in value.items()}
        names = [field.name for field in fields(value)] if is_dataclass(value) else value.__struct_fields__
        changes = {name: self.copy(getattr(value, name)) for name in names} | self.special(value)
        changed: Any = msgspec.structs.replace if isinstance(value, msgspec.Struct) else replace
        return changed(value, **changes)


class _Censor(_Rewriter):
    """A user or a host may be called "data", so a name is hidden only in a path, an address or an argument."""

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, None] = {}
        home = os.path.join(os.path.expanduser("~"), "")
        # Only where a path begins: a container's home may be /app, and src/app/ is not in it.
        self._home = re.compile(rf"(?<![\w.~-]){re.escape(home)}" if len(home) > 1 else "(?!)")
        host = socket.gethostname() or "localhost"
        self._names = {host: "HOST", host.split(".")[0]: "HOST"}
        with contextlib.suppress(OSError, KeyError, ImportError):  # the last where there is no `pwd`, before 3.13
            self._names[getpass.getuser()] = "USER"
        name = f"(?:{'|'.join(map(re.escape, self._names))})"
        self._in_path = re.compile(rf"(?<=[/\\@]){name}(?![\w.-])|(?<![\w.-]){name}(?=@)")
        self._in_argument = re.compile(rf"(?<![\w.-]){name}(?![\w.-])")

    def rewrite(self, words: str) -> str:
        return self._in_path.sub(self._hide, self._home.sub(lambda _: f"~{os.sep}", words))

    def special(self, record: object) -> dict[str, object]:
        if isinstance(record, Site | FindingSite) and not _CELL.fullmatch(record.file):
            self.files[self.rewrite(record.file)] = None
        if isinstance(record, Begin):
            return {"command": [self._in_argument.sub(self._hide, self.rewrite(word)) for word in record.command]}
        return {}

    def _hide(self, name: re.Match[str]) -> str:
        return self._names[name[0]]


class _Redactor(_Rewriter):
    """Files get numbers in the order in which they were met, so the JSON and the page agree on a finding's."""

    def __init__(self, files: dict[str, None]) -> None:
        super().__init__()
        self._numbers = {file: f"file{at + 1}" for at, file in enumerate(files)}
        self._numbers = {os.path.basename(file): name for file, name in self._numbers.items()} | self._numbers
        # A loop's name is a file and a line, and a file's name may have any character.
        names = "|".join(map(re.escape, sorted(self._numbers, key=len, reverse=True))) or "(?!)"
        self._cited = re.compile(rf"(?:{names})(?=:\d)")

    def rewrite(self, words: str) -> str:
        return _PATH.sub("…", _KEY.sub("[…]", self._cited.sub(lambda file: self._numbers[file[0]], words)))

    def special(self, record: object) -> dict[str, object]:
        if isinstance(record, Site | FindingSite):
            return {"source": "", "file": self._numbers.get(record.file, record.file)}
        return {"command": []} if isinstance(record, Begin) else {}
