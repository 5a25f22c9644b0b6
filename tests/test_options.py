import numpy as np
import pytest
import torch
from support import run_python

import halfcat as hc


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("inputs", "keywords", "words"),
    [
        ([ones(300, 300)] * 2, {}, "copy runs of bytes"),
        ([ones(300, 300), ones(300, 300).T], {}, "transpose tiles"),
        ([ones(300, 300)] * 3, {"dim": -1, "stack": True}, "interleave"),
        ([ones(300, 600)[:, ::2]], {}, "stepped rows"),
        ([ones(300, 300)], {"dtype": "float32"}, "cast while copying"),
        (
            [ones(300, 300)],
            {"dtype": "complex64"},
            "NumPy joins 1 inputs into shape (300, 300), because the kernels do not make this cast",
        ),
        ([ones(3000, 300)], {}, "recycled"),
        ([torch.ones(1 << 22, requires_grad=True)], {}, "Gradients are recorded"),
        ([torch.ones(1 << 14, requires_grad=True)], {}, "torch joins"),
    ],
)
def test_explain_names_the_path(inputs, keywords, words):
    assert words in hc.explain(inputs, **keywords)


def test_explain_copies_nothing_and_raises_as_cat_does():
    out = np.zeros(100_000)
    assert "written into out" in hc.explain([np.ones(100_000)], out=out)
    assert "temporary" in hc.explain([out[::-1]], out=out)
    assert not out.any()
    with pytest.raises(hc.ShapeError, match="input 1"):
        hc.explain([ones(2), ones(2, 2)])


def test_threads_follow_the_options_and_then_torch():
    inputs, before = [ones(1 << 22)], torch.get_num_threads()
    with hc.options(threads=3):
        with hc.options(threads=1):
            assert "Threads: 1." in hc.explain(inputs)
        assert "Threads: 3." in hc.explain(inputs)
    torch.set_num_threads(1)
    try:
        assert "Threads: 1." in hc.explain(inputs)
    finally:
        torch.set_num_threads(before)


def test_blocks_may_end_in_any_order():
    first, second = hc.options(threads=5), hc.options(threads=7)
    usual = hc.explain([ones(1 << 22)])
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert "Threads: 7." in hc.explain([ones(1 << 22)])
    second.__exit__(None, None, None)
    assert hc.explain([ones(1 << 22)]) == usual


@pytest.mark.parametrize("option", [{"threads": 0}, {"cache_bytes": -1}, {"delegate": 2}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))), hc.options(**option):
        pass


@pytest.mark.parametrize(
    ("environment", "size", "words"),
    [
        ({"HALFCAT_THREADS": "3"}, 1 << 22, "Threads: 3."),
        ({"OMP_NUM_THREADS": "1"}, 1 << 22, "Threads: 1."),
        ({"HALFCAT_CACHE_BYTES": "0"}, 1 << 18, "allocated by NumPy"),
        ({"HALFCAT_DELEGATE": "0"}, 1, "kernels join"),
        ({}, 1, "tiny"),
    ],
)
def test_the_environment_sets_options(environment, size, words):
    assert words in run_python(
        f"import numpy, halfcat; print(halfcat.explain([numpy.ones({size})]))", **environment
    )


def test_a_bad_variable_is_named():
    with pytest.raises(AssertionError, match="HALFCAT_THREADS must be a whole number, not 'many'"):
        run_python("import halfcat", HALFCAT_THREADS="many")
