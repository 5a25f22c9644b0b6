"""One call of each builtin and each way out of it, at any size, for the tests of hard conditions."""

import numpy as np
import torch
from support import as_numpy

import halfcat as hc


def _refused(function, *arguments):
    try:
        function(*arguments)
    except (hc.ShapeError, IndexError) as error:
        return np.array(len(str(error)))
    raise AssertionError("it was not refused")


def _appended(*inputs):
    buffer = hc.Buffer()
    return [buffer.append(x) for x in inputs][-1]


def _stepped(table, grad):
    weight = table.clone()
    weight.grad = grad
    hc.optim.Adagrad([weight], stochastic_rounding=False).step()
    return weight


def calls(backend, rows):
    """The calls by name, and the objects that they use."""
    values, m = np.arange(rows * 8).reshape(rows, 8) % 61, hc.math
    x, index = backend.array(values), backend.array(np.arange(rows) * 7 % rows // 2, "int64")
    pair, flat, wrong = [x, x[:, :3]], x.reshape(-1), index + rows
    table = {
        "cat": lambda: hc.cat(pair, 1),
        "cast": lambda: hc.stack([x, x], -1, dtype=backend.dtype("float32")),
        "out": lambda: hc.cat([x], out=backend.library.empty_like(x)),
        "flat": lambda: hc.cat([x, x], None),
        "split": lambda: hc.split(x, [3, 5], 1)[1],
        "split into": lambda: hc.split(x, 8, 1, out=[backend.library.empty_like(x)])[0],
        "contiguous": lambda: hc.contiguous(x.T),
        "take": lambda: hc.take(x, index),
        "Loader": lambda: next(iter(hc.Loader(x, rows, shuffle=True, seed=0, to=backend.name))),
        "pad_stack": lambda: hc.pad_stack(pair),
        "Buffer": lambda: _appended(x, x, x),
        "misfit": lambda: _refused(hc.cat, pair),
        "mul": lambda: m.mul(x, 0.9),
        "sum": lambda: m.sum(x, 0),
        "index_add": lambda: m.index_add(x, 0, index, x),
        "scatter_add": lambda: m.scatter_add(flat, 0, index, flat),
        "bad index": lambda: _refused(m.index_select, x, 0, wrong),
        "topk": lambda: m.topk(flat, rows // 2).indices,
        "nearest": lambda: m.nearest(x, x[:3], 2).indices,
        "nonzero": lambda: m.nonzero(x),
    }
    if backend.name == "torch":
        sparse = torch.sparse_coo_tensor(
            index.expand(2, -1).clone(), x, (rows, rows, 8), check_invariants=True
        )
        grad = torch.sparse_coo_tensor(index[None], x, x.shape, check_invariants=True)
        table["optimizer"] = lambda: _stepped(x, grad)
        table["coalesce"] = lambda: hc.sparse.coalesce(sparse).values()
        table["sparse sum"] = lambda: hc.sparse.sum(sparse, (0, 2)).values()
        table["sparse select"] = lambda: hc.sparse.index_select(sparse, 0, index).values()
    return table, [x, pair, pair[1], index, x.dtype]


def results(table):
    return {name: as_numpy(call()).tobytes() for name, call in table.items()}
