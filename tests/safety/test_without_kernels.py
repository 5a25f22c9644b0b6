"""Every in-memory call on Windows, where no kernel runs. Elsewhere halfcat is shown a likeness of Windows.

This file needs no conftest, whose helpers are for POSIX.
"""

import subprocess
import sys

AS_WINDOWS = """
import builtins, ctypes, mmap, os, sys, types

def likeness(module, missing=(), **changes):
    kept = {name: value for name, value in vars(module).items() if not name.startswith(missing)}
    copy = types.ModuleType(module.__name__)
    vars(copy).update(kept | changes)
    return copy

def no_program_library(name, *arguments, **options):
    return ctypes.CDLL(name + "", *arguments, **options)

posix_only = ("fork", "register_at_fork", "sched_", "sysconf", "geteuid", "memfd", "posix_", "fchmod")
modules = {
    "os": likeness(os, posix_only, name="nt"),
    "sys": likeness(sys, ("abiflags",), platform="win32"),
    "mmap": likeness(mmap, ("PROT_", "MAP_", "MADV_")),
    "ctypes": likeness(ctypes, CDLL=no_program_library),
}
real_import = builtins.__import__

def import_on_windows(name, scope=None, *rest, **options):
    if (scope or {}).get("__name__", "").startswith("halfcat"):
        if name in ("fcntl", "resource", "pwd"):
            raise ModuleNotFoundError(name)
        if name in modules:
            return modules[name]
    return real_import(name, scope, *rest, **options)

builtins.__import__ = import_on_windows
"""
CALLS = """
import sys, warnings, numpy as np, torch, halfcat as hc
warnings.filterwarnings("error", ".*halfcat")
values = np.arange(1 << 18).reshape(-1, 64) % 7
for xp in (np, torch):
    x, rows, m = xp.asarray(values, dtype=xp.float16), xp.asarray([5, 0, 5]), hc.math
    pieces = hc.split(x, [3, 61], 1)
    buffer = hc.Buffer(window=len(x))
    buffer.append(x)
    copies = {
        "cat": hc.cat(pieces, 1),
        "consume": hc.cat([x] * 20, consume=True)[: len(x)],
        "stack": hc.stack(hc.unstack(x, 1), 1, dtype=xp.float32),
        "contiguous": hc.contiguous(x.T).T,
        "pad_stack": hc.pad_stack([x, x[:1]])[0],
        "Buffer": buffer.append(x),
        "collate": hc.collate([x, x])[1],
        "caffe2": hc.caffe2.concat(pieces)[0],
        "Loader": hc.cat(list(hc.Loader(hc.Shards([x[:9], x[9:]]), 1000))),
        "arithmetic": m.div(m.mul(x, 3), 3),
        "matmul": m.matmul(x, xp.eye(64, dtype=xp.float16)),
    }
    for name, copy in copies.items():
        assert np.array_equal(np.asarray(copy), values), name
    assert hc.take(x, rows).tolist() == m.index_select(x, 0, rows).tolist() == values[[5, 0, 5]].tolist()
    assert m.sum(x, 0, dtype=xp.float32).tolist() == values.sum(0).tolist()
    assert m.index_add(x, 0, rows, x[:3])[5].tolist() == values[[5, 0, 2]].sum(0).tolist()
    assert m.topk(x[0], 2)[0].tolist() == [6, 6] and m.norm(x[0, 3:5]) == 5
    shuffled = hc.cat(list(hc.Loader(xp.arange(100), 7, shuffle=True, seed=0))).tolist()
    assert shuffled != sorted(shuffled) == list(range(100))
    assert "unavailable" in hc.explain([x])
with hc.enable():
    table = torch.nn.Embedding(9, 2, sparse=True, _weight=torch.ones(9, 2, dtype=torch.float16))
    optimizer = hc.optim.SGD(table.parameters(), lr=0.25)
    (table(rows).sum() + table(rows[:1]).sum()).backward()
    optimizer.step()
    assert table.weight[:, 0].tolist() == [0.75, 1, 1, 1, 1, 0.25, 1, 1, 1]
    assert torch.cat([x, x]).shape == (2 * len(x), 64) and (np.asarray(x) * 2).max() == 12
    assert len(list(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 1024))) == 4
assert "llvmlite" not in sys.modules
"""


def test_numpy_or_torch_answers_every_call():
    program = CALLS if sys.platform == "win32" else AS_WINDOWS + CALLS
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
