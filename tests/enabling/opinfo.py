"""Runs torch's own samples and error inputs with halfcat off and on.

It is a program of its own, because importing them changes torch's settings.
"""

import json
import warnings

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import halfcat as hc
from halfcat.kernels.observation import observe, observer

NAMES = (
    *("cat", "stack", "hstack", "vstack", "dstack", "column_stack", "block_diag", "roll", "repeat", "tile"),
    *("clone", "contiguous", "reshape", "reshape_as", "flatten", "ravel", "to", "float", "half", "bfloat16"),
    *("permute_copy", "transpose_copy", "expand_copy", "slice_scatter", "constant_pad_nd"),
)
counts = {"samples": 0, "errors": 0, "taken": 0}


def enter(kind, nbytes):
    return 1


def leave(taken, nanoseconds):
    counts["taken"] += taken
    return 0


def bits(x):
    """Read without torch's copies, and with one NaN for all."""
    values = np.array(x.tolist())
    return np.where(np.isnan(values), np.nan, values).tobytes()


def outcome(op, sample):
    """The results and gradients, with their layouts; or the error."""
    try:
        results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
        if outputs := [x for x in results if x.requires_grad]:
            inputs = [
                x for x in tree_leaves((sample.input, sample.args)) if getattr(x, "requires_grad", False)
            ]
            grads = [torch.arange(x.numel()).view(x.shape).remainder(7).to(x.dtype) for x in outputs]
            results += [
                x for x in torch.autograd.grad(outputs, inputs, grads, allow_unused=True) if x is not None
            ]
    except Exception as error:
        return type(error), str(error)
    return [(x.dtype, x.shape, x.stride(), x.requires_grad, bits(x)) for x in results]


def main():
    warnings.simplefilter("ignore")
    calls = []
    for op in (op for op in op_db if op.name in NAMES):
        samples = list(op.reference_inputs("cpu", torch.float16, requires_grad=True))
        calls += [(op, sample) for sample in (*samples, *(sample.noncontiguous() for sample in samples))]
        calls += [
            (op, error.sample_input) for error in (op.error_inputs("cpu") if op.error_inputs_func else ())
        ]
    expected = [outcome(*call) for call in calls]
    with hc.options(delegate=False), hc.enable():
        observe(enter, leave)
        for (op, sample), theirs in zip(calls, expected, strict=True):
            assert outcome(op, sample) == theirs, f"{op.name}: {sample}"
            counts["errors" if isinstance(theirs, tuple) else "samples"] += 1
        observer.enter = 0
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
