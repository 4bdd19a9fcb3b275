"""Finds, among many objects, the few from which an array can be reached.

With a framework imported there are a million, so this is compiled. Where it could not be, the work on each object is
still left to C, in batches, which takes several times as long.
"""

import gc
import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import compress, filterfalse
from operator import not_
from types import CodeType, ModuleType

BATCH = 128
# Objects of these types lead nowhere, or, for a module, only to globals that are roots of their own. Common ones first.
_LEAVES = (str, type(None), int, CodeType, float, bool, weakref.ref, ModuleType, bytes, bytearray, complex, range)
LEAF_IDS = frozenset(map(id, _LEAVES))  # hashing a class runs its metaclass's code, and may fail

ClassTest = Callable[[type], bool]


def ancestors(
    starts: list[object],
    barriers: list[object],
    is_wanted: ClassTest,
    opens_class: ClassTest | None,
    must_stop: Callable[[int], bool],
) -> tuple[list[object], int]:
    """Of all that the starts lead to without passing a barrier: objects of a wanted type, and those that lead to one.

    Also returns how many objects were met. `must_stop` is asked now and then, with their number so far.
    With no `opens_class` the starts are the whole heap, so any other object that the collector tracks is frozen, and
    is left out.
    """
    return _ancestors(starts, barriers, _LEAVES, is_wanted, opens_class, must_stop)


def _in_python(
    starts: list[object],
    barriers: list[object],
    leaves: tuple[type, ...],
    is_wanted: ClassTest,
    opens_class: ClassTest | None,
    must_stop: Callable[[int], bool],
) -> tuple[list[object], int]:
    met = set(map(id, barriers))
    leaf_ids = set(map(id, leaves))
    wanted: dict[int, bool] = {}
    found: dict[int, object] = {}
    batches: list[tuple[list[object], frozenset[int]]] = []
    pending = _newly_met(_without(starts, leaf_ids), met)
    done = 0
    while done < len(pending) and not must_stop(len(pending)):
        batch = pending[done : done + BATCH]
        done += len(batch)
        kinds = dict(zip(_type_ids(batch), map(type, batch), strict=True))
        wanted.update({key: is_wanted(kinds[key]) for key in kinds.keys() - wanted.keys()})
        found.update((id(each), each) for each in _of_types(batch, set(filter(wanted.get, kinds))))
        if opens_class is not None:
            batch = [each for each in batch if not _is_closed_class(each, opens_class)]
        children = _without(gc.get_referents(*batch), leaf_ids)
        batches.append((batch, frozenset(map(id, children))))
        # The collector does not list ndarrays, or a dict of them.
        pending += _newly_met(children if opens_class else list(filterfalse(gc.is_tracked, children)), met)
    frontier = set(found)
    while frontier and not must_stop(len(pending)):
        parents = {
            id(each): each
            for batch, children in batches
            if not children.isdisjoint(frontier)
            for each in batch
            if id(each) not in found and not frontier.isdisjoint(map(id, gc.get_referents(each)))
        }
        found.update(parents)
        frontier = set(parents)
    return list(found.values()), len(pending)


def _is_closed_class(candidate: object, opens_class: ClassTest) -> bool:
    return issubclass(type(candidate), type) and not opens_class(candidate)  # type: ignore[arg-type]


def _newly_met(objects: list[object], met: set[int]) -> list[object]:
    by_id = dict(zip(map(id, objects), objects, strict=True))
    new = list(map(by_id.__getitem__, filterfalse(met.__contains__, by_id)))
    met.update(by_id)
    return new


def _without(objects: list[object], type_ids: set[int]) -> list[object]:
    return list(compress(objects, map(not_, map(type_ids.__contains__, _type_ids(objects)))))


def _of_types(objects: list[object], type_ids: set[int]) -> Iterator[object]:
    return compress(objects, map(type_ids.__contains__, _type_ids(objects)))


def _type_ids(objects: list[object]) -> Iterator[int]:
    return map(id, map(type, objects))


_ancestors = _in_python
with suppress(ImportError):
    _ancestors = importlib.import_module("diag.capture.holders._ancestry").ancestors
