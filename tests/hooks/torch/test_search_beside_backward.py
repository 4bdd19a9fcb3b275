"""torch is not safe against a reader of saved tensors, gradients and graphs while another thread drops them.

A failure here may be a crash.
"""

import threading
import weakref
from contextlib import contextmanager

import pytest
import torch

from diag.hooks.torch.holders import TorchInspector


def links(*owners):
    found = (link for owner in owners for link in TorchInspector(None, None).hidden_references(owner))
    return {link.suffix for link in found if link.target is not None}


class Stop:
    """Holds another thread at the point where it calls `here`."""

    def __init__(self):
        self._inside, self._go_on = threading.Event(), threading.Event()

    def here(self):
        self._inside.set()
        self._go_on.wait(60)

    def when_freed(self, tensor):
        weakref.finalize(tensor.untyped_storage(), self.here)
        return tensor

    @contextmanager
    def during(self, work):
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            assert self._inside.wait(60)
            yield
        finally:
            self._go_on.set()
            thread.join(60)


def test_a_saved_tensor_that_a_backward_pass_is_freeing():
    stop, weight = Stop(), torch.ones((), requires_grad=True)
    result = weight * stop.when_freed(torch.ones(()))
    assert "._raw_saved_other.data" in links(result.grad_fn)
    with stop.during(result.backward):
        assert links(result, result.grad_fn) == {".grad_fn", ".next_functions[0][0]"}


def assign(weight):
    weight.grad = None


def delete(weight):
    del weight.grad


def assign_by_name(weight, name="grad"):
    setattr(weight, name, None)


@pytest.mark.parametrize("drop", [assign, delete, assign_by_name])
def test_a_gradient_that_is_being_freed(drop):
    stop, weight = Stop(), torch.ones(4, requires_grad=True)
    weight.grad = stop.when_freed(torch.ones(4))
    assert links(weight) == {".grad"}
    with stop.during(lambda: drop(weight)):
        assert not links(weight)


def test_a_graph_that_is_being_freed():
    stop = Stop()
    result = torch.ones(4, requires_grad=True) * stop.when_freed(torch.ones(4))
    with stop.during(lambda: result.detach_()):
        assert not links(result)


def test_a_list_of_saved_tensors_that_is_freed_half_way_through():
    indices = [torch.tensor([0]), torch.tensor([1])]
    result = torch.ones(2, 2, requires_grad=True)[indices[0], indices[1]]
    found = (link for link in TorchInspector(None, None).hidden_references(result.grad_fn) if link.kind == "saved")
    first = next(found)
    result.backward()
    assert [id(link.target) for link in (first, *found)] == list(map(id, indices))


def test_a_written_view_is_not_asked_for_its_node_beside_other_threads():
    """That takes a lock, which another thread may hold while it waits for the GIL."""
    stop, base = Stop(), torch.ones(4, requires_grad=True) * 2
    view = base[:2]
    with stop.during(stop.here):
        assert links(view) == {"._base", ".grad_fn"}
        base.add_(1)
        assert links(view) == {"._base", "._base.grad_fn"}


def test_a_thread_that_only_mentions_gradients_hides_nothing():
    stop, weight = Stop(), torch.ones(4, requires_grad=True)
    weight.grad, result = torch.ones(4), weight.exp()

    def work():
        stop.here()
        weight.grad = None

    with stop.during(work):
        assert links(weight, result.grad_fn) >= {".grad", "._raw_saved_result.data"}
