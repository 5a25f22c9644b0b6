"""The contract of the public calls when the Triton kernels carry them out."""

import pytest
import torch

import halfcat as hc
from halfcat.backends.torch import cuda as route
from halfcat.kernels.cuda import regimes
from halfcat.padding import pad_stack


@pytest.fixture
def values(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, torch.float16)


@pytest.fixture
def undelegated():
    with hc.options(delegate=False):
        yield


def all_equal(got, expected):
    return all(torch.equal(ours, theirs) for ours, theirs in zip(got, expected, strict=True))


def test_chunk_and_the_caffe2_operators(values, launches, kernels_only):
    inputs = [values(2, 4, 5), values(2, 2, 5)]
    whole, info = hc.caffe2.concat(inputs)
    assert torch.equal(whole, torch.cat(inputs, 1))
    assert all_equal(hc.caffe2.split(whole, split=info), inputs)
    assert all_equal(hc.caffe2.split_by_lengths(whole, [1, 3, 1, 1], 2), inputs)
    assert all_equal(hc.chunk(whole, 4, -1), whole.chunk(4, -1))
    assert len(launches) == 4


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, y: [hc.cat([x, y.float()], 1)], lambda x, y: [torch.cat([x, y.float()], 1)]),
        (lambda x, y: [hc.stack([x, y], -1)], lambda x, y: [torch.stack([x, y], -1)]),
        (lambda x, y: hc.split(x * y, [1, 5], 1), lambda x, y: (x * y).split([1, 5], 1)),
        (lambda x, y: hc.unstack(x * y), lambda x, y: (x * y).unbind()),
        (
            lambda x, y: [pad_stack([x, y[:1]])],
            lambda x, y: [torch.nn.utils.rnn.pad_sequence([x, y[:1]], batch_first=True)],
        ),
    ],
    ids=["cat", "stack", "split", "unstack", "pad_stack"],
)
def test_gradients(ours, theirs, values, launches, kernels_only):
    leaves = [values(3, 6).requires_grad_() for _ in range(2)]
    got, expected = ours(*leaves), theirs(*leaves)
    assert all_equal(got, expected)
    assert len(launches) == 1
    weights = [values(*part.shape).to(part.dtype) for part in expected]
    assert all_equal(
        torch.autograd.grad(got, leaves, weights), torch.autograd.grad(expected, leaves, weights)
    )


def test_results_are_ordinary_and_out_gets_a_new_version(values, device, launches, kernels_only):
    x = values(4, 8)
    result = hc.cat([x, x])
    assert (result.device, result.untyped_storage().nbytes()) == (device, result.nbytes)
    version = result._version
    hc.cat([x, x], out=result)
    assert result._version > version
    assert torch.equal(result.resize_(100, 8)[4:8], x)
    with torch.inference_mode():
        assert hc.cat([x.clone(), x]).is_inference()
    assert len(launches) == 3


def test_out_may_overlap_an_input(values, launches, undelegated):
    x = values(8)
    expected = x.roll(4)
    assert torch.equal(hc.cat([x[4:], x[:4]], out=x), expected)
    assert len(launches) == 1  # into a temporary


def test_nothing_is_launched_for_a_bad_call(values, launches, undelegated):
    with pytest.raises(hc.ShapeError, match="input 2 has size 4 in dim 1"):
        hc.cat([values(2, 3), values(2, 3), values(2, 4)])
    with pytest.raises(RuntimeError, match="input 1 is on meta, but input 0 is on"):
        hc.cat([values(2, 3), values(2, 3).to("meta")])
    assert not launches


def test_what_the_kernels_cannot_see_goes_to_torch(values, device, launches, undelegated):
    x, z = values(4), torch.tensor([2 + 5j], device=device)
    assert hc.cat([z.conj(), z]).tolist() == [2 - 5j, 2 + 5j]
    assert hc.cat([x, x.long()]).dtype == torch.float16
    assert hc.cat([x[:0], x[:0]]).shape == (0,)
    assert torch.equal(torch.vmap(lambda row: hc.stack([row, row]))(x), torch.stack([x, x], 1))
    assert not launches


def test_consume_is_one_launch(values, launches, kernels_only):
    inputs = [values(5), values(3)]
    expected = torch.cat(inputs)
    assert torch.equal(hc.cat(inputs, consume=True), expected)
    assert (inputs, len(launches)) == ([], 1)


def test_new_lengths_ranks_counts_and_alignments_share_one_kernel(values, launches, kernels_only):
    for inputs in (
        [values(1)],
        [values(16), values(17)],
        [values(3, 5, 64)] * 5,
        [values(64, 64).T, values(1, 64)],
    ):
        assert torch.equal(hc.cat(inputs), torch.cat(inputs))
    assert len(launches) == 4
    assert len({(launch.name, launch.constants) for launch in launches}) == 1


@pytest.mark.parametrize("count", [2, 30])
def test_a_captured_call_replays_on_new_values(count, values, captured, launches, kernels_only):
    inputs = [values(1 + i, 8) for i in range(count)]
    pad_stack(inputs[:2])
    with captured() as replay:
        joined, padded = hc.cat(inputs), pad_stack(inputs[:2], fill=3)
    for _ in range(2):
        hc.cat([values(2, 8)] * count)  # takes any host memory that the captured call has let go of
        for x in inputs:
            x.copy_(values(*x.shape))
        replay()
        assert torch.equal(joined, torch.cat(inputs))
        assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(inputs[:2], True, 3))


def test_a_warm_up_with_a_large_table_starts_every_kernel_that_a_capture_needs(
    device, values, kernels_only, monkeypatch
):
    launcher, started, inputs = route.launcher_of(device), [], [values(2, 8)] * 40
    start = launcher.start
    monkeypatch.setattr(launcher, "_has_written_words", False)
    monkeypatch.setattr(launcher, "start", lambda name, *rest: (started.append(name), start(name, *rest)))
    hc.cat(inputs)
    hc.cat(inputs)
    assert started == ["write_words", "copy_boxes", "copy_boxes"]


@pytest.fixture
def defaults(monkeypatch):
    """Replaces the regimes that go to the kernels by default."""

    def enter(joins, cuts):
        for table, entries in ((regimes.DEFAULT_JOINS, joins), (regimes.DEFAULT_CUTS, cuts)):
            table.clear()
            table.update(entries)
        route.follow_regimes()

    before = dict(regimes.DEFAULT_JOINS), dict(regimes.DEFAULT_CUTS)
    with hc.options(delegate=True):
        yield enter
    enter(*before)


def test_only_the_entered_regimes_take_the_kernels_by_default(values, defaults, launches):
    narrow, small, plain = [values(12_000, 1)] * 2, [values(9000, 1)] * 2, [values(1000, 16)] * 2
    whole = torch.cat(narrow, 1)
    for joins, cuts, expected in (
        ({}, {}, []),
        ({regimes.NARROW: 40_000}, {}, [0]),
        ({}, {regimes.NARROW: 1}, [1]),
    ):
        defaults(joins, cuts)
        launches.clear()
        for inputs in (narrow, small, plain):
            assert torch.equal(hc.cat(inputs, 1), torch.cat(inputs, 1))
        assert all_equal(hc.split(whole, 1, 1), narrow)
        assert [launch.constants[3] for launch in launches] == expected  # whether it is a cut


def test_explain_names_the_regime_or_the_reason(values, defaults, device, launches):
    inputs = [values(64, 64), values(64, 64).T]
    defaults({}, {})
    assert hc.explain(inputs).endswith("the kernels take such a call only with delegate=False.")
    with hc.options(delegate=False):
        assert hc.explain(inputs) == (
            f"halfcat's Triton kernels join 2 inputs into shape (128, 64) on {device}: "
            "a piece's memory order is not the whole's."
        )
    assert not launches


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="streams exist only on a GPU")


@needs_gpu
@pytest.mark.parametrize("count", [2, 300])
def test_calls_queue_on_the_current_stream_and_do_not_wait(count, values, launches, kernels_only):
    inputs, stream = [values(64) for _ in range(count)], torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        inputs[0].fill_(1)
        warm = [hc.cat(inputs) for _ in range(3)]  # loads the kernels, and grows torch's allocators
        del warm
        stream.synchronize()
        torch.cuda._sleep(2 * 10**9)
        inputs[0].fill_(5)
        result = hc.cat(inputs)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(result, torch.cat(inputs))
    assert len(launches) == 4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_calls_run_on_the_tensors_own_device(kernels_only):
    x = torch.arange(999.0, device="cuda:1")
    assert torch.equal(hc.cat([x, x]), torch.cat([x, x]))
    assert torch.cuda.current_device() == 0
