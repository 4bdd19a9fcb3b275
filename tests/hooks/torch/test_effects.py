"""Corrections to the schemas of ops that the sweep cannot run with no GPU."""

import pytest
import torch

from diag.hooks.torch.effects import effects_of


@pytest.mark.parametrize("name", ["_cudnn_rnn", "_cudnn_rnn_backward", "miopen_rnn"])
def test_a_recurrent_layer_reads_its_input_and_not_the_shared_dropout_state(name):
    reads = {operand.name: operand.reads for operand in effects_of(getattr(torch.ops.aten, name).default).operands}
    assert (reads["input"], reads["dropout_state"]) == (True, False)
