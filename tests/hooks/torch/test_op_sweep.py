"""torch's own op samples: recording changes no result, and the recorded writes are the ones that happen.

A seeded part runs by default; DIAG_SWEEP=all runs every sample of every op. docs/torch.md explains the exceptions.
"""

import itertools
import os
import random
import warnings

import pytest
import torch
from support import events_of
from torch.utils._pytree import tree_leaves

import diag
from diag.session import Session
from diag.trace.events import Alloc, Enter, Layout, Op

EVERYTHING = os.environ.get("DIAG_SWEEP") == "all"
PARTS = 8 if EVERYTHING else 1
# Always in the seeded part, since their schemas or their kernels do something unusual.
AWKWARD = {"nn.functional.batch_norm", "nn.functional.instance_norm", "nn.functional.embedding", "index_put", "resize_"}
AWKWARD |= {"nn.functional.rrelu", "addmm", "t", "unsafe_split", "masked_fill", "normal", "native_batch_norm"}

# Their results are whatever the memory held.
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# Under any dispatch mode torch takes another formula for these, which differs in the last digits.
ROUNDED_DIFFERENTLY = {"prod", "masked.prod", "linalg.svdvals", "linalg.eigvalsh"}
ROUNDED_DIFFERENTLY |= {"linalg.norm", "linalg.matrix_norm", "linalg.cond", "norm.nuc"}  # through svdvals
# Its default driver differs so from call to call, with no mode.
ROUNDED_DIFFERENTLY |= {"linalg.lstsq", "linalg.lstsq.grad_oriented"}
# These do write, but on torch's samples what they write is what was there.
WRITE_THE_SAME_VALUES = {"conj_physical in place", "nan_to_num in place"}


def selected_ops(part):
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if op.name not in UNINITIALIZED and op.supported_dtypes("cpu")]
    if EVERYTHING:
        return ops[part::PARTS]
    return random.Random(0).sample(ops, 60) + [op for op in ops if op.name in AWKWARD]


def calls(op):
    """Each sample in each variant, made anew from the same seed: its name, the function, and its arguments."""
    dtypes = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    variants = [("plain", op.op, False), ("in place", op.inplace_variant, False)]
    for variant, function, grad in [*variants, ("backward", differentiable and op.op, True)]:
        torch.manual_seed(0)
        random.seed(0)
        samples = (
            list(itertools.islice(op.sample_inputs("cpu", dtype, grad), None if EVERYTHING else 4)) if function else []
        )
        for index, sample in enumerate(samples):
            if variant != "in place" or not sample.broadcasts_input:
                yield f"{variant} {index}", function, (sample.input, *sample.args), sample.kwargs


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def outcome(function, args, kwargs):
    torch.manual_seed(1)
    try:
        given = tensors((args, kwargs))
        versions = [each._version for each in given]
        results = tree_leaves(function(*args, **kwargs))
        results += [each._version > before for each, before in zip(given, versions, strict=True)]
        losses = [each.to_dense().abs().sum() for each in tensors(results) if each.requires_grad]
        leaves = [each for each in given if each.requires_grad]
        return results + (list(torch.autograd.grad(losses, leaves, allow_unused=True)) if losses and leaves else [])
    except Exception as error:
        return [type(error).__name__]


def storage_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).clone()


def same(plain, recorded, tolerance):
    try:
        if len(plain) != len(recorded):
            return False
        for a, b in zip(plain, recorded, strict=True):
            if isinstance(a, torch.Tensor | float | complex):
                torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
            elif a != b:
                return False
    except (AssertionError, TypeError):
        return False
    return True


def covered(region, layout, nbytes):
    mask = torch.zeros(nbytes, dtype=torch.bool)
    for pick in region.picks or [0]:
        mask.as_strided((*layout.shape, layout.itemsize), (*layout.strides, 1), region.offset + pick).fill_(True)
    return mask


@pytest.mark.parametrize("part", range(PARTS))
def test_results_and_writes(part):
    warnings.simplefilter("ignore")
    problems, changes = set(), {}
    with diag.record() as recording:
        recorder = Session.current.recorder
        recorder.schedule.is_due = lambda *counters: False  # holder searches would take most of the time
        for op in selected_ops(part):
            name = f"{op.name}.{op.variant_test_name}".rstrip(".")
            with recorder.paused(), torch._C._DisableTorchDispatch():
                expected = [outcome(*call[1:]) for call in calls(op)]
                again = list(calls(op))
            for plain, (label, function, args, kwargs) in zip(expected, again, strict=True):
                with recorder.paused():
                    dense = [each for each in tensors((args, kwargs)) if each.layout == torch.strided]
                    before = [(each.untyped_storage(), storage_bytes(each.untyped_storage())) for each in dense]
                with diag.scope(f"{name} {label}"):
                    recorded = outcome(function, args, kwargs)
                with recorder.paused():
                    if not same(plain, recorded, 1e-4 if name in ROUNDED_DIFFERENTLY else 0):
                        problems.add(f"{name}: other results ({label.rpartition(' ')[0]})")
                    changes[f"{name} {label}"] = [
                        (
                            claim.buffer.id if (claim := recorder.buffers.claim_of(storage)) else 0,
                            old != storage_bytes(storage),
                        )
                        for storage, old in before
                        if storage.nbytes() == len(old)
                    ]

    layouts = {layout.id: layout for layout in events_of(recording, Layout)}
    call_of = {}
    for scope in events_of(recording, Enter):
        call_of[scope.scope] = scope.name if scope.kind == "user" else call_of.get(scope.parent)
    writes = {}
    for op in events_of(recording, Op):
        for region in op.writes:
            writes.setdefault((call_of[op.scope], region.buffer), []).append(region)
    changed_at_all, written_at_all = set(), set()
    for call, buffers in changes.items():
        kind = call.rpartition(" ")[0]
        for buffer, changed in buffers:
            regions = writes.get((call, buffer), [])
            if regions:
                written_at_all.add(kind)
                changed_at_all.update([kind] * bool(changed.any()))
            for region in regions:
                changed = changed & ~covered(region, layouts[region.layout], len(changed))
            if changed.any():
                problems.add(f"{kind}: a change that no recorded write covers")
    problems.update(
        f"{kind}: writes, and no sample changes" for kind in written_at_all - changed_at_all - WRITE_THE_SAME_VALUES
    )
    print(
        f"{len(changes)} calls of {len(selected_ops(part))} ops, {len(changed_at_all)} variants that change an argument"
    )
    assert not problems, "\n".join(sorted(problems))
    assert len(changed_at_all) >= 10
    assert events_of(recording, Alloc)
    assert not [gap for gap in recording._results.summary().gaps if "fault" in gap]
