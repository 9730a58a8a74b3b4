"""`flex_attention` on the CPU, against eager's results and the written-out formula's gradients."""

import functools

import pytest
import stoker
import torch
from conftest import assert_same, check
from stoker import _handover
from stoker._notices import notice
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

LENGTH = 300
DOCUMENT = torch.arange(LENGTH) // 70
blocking = functools.partial(stoker.compile, fullgraph=True, background=False)


def in_document(_batch, _head, query, key):
    return (DOCUMENT[query] == DOCUMENT[key]) & (query >= key)


def window_and_sinks(batch, head, query, key):
    return ((query - key).abs() < 9 + head + batch) | (key < 2)


def late_queries_see_nothing(_batch, _head, query, key):
    return (query < 100) & (key <= query)


def mask_of(mask_mod, length=LENGTH):
    return create_block_mask(mask_mod, 2, 4, length, length, device="cpu")


@pytest.mark.parametrize("mask_mod", [in_document, window_and_sinks, late_queries_see_nothing])
def test_masks_give_eagers_results_and_strides(mask_mod):
    mask, slopes = mask_of(mask_mod), torch.rand(4)

    def attend(query, key, value):
        score_mod = lambda score, _, head, i, j: score + slopes[head] * (j - i) / 50  # noqa: E731
        output, extras = flex_attention(
            query.transpose(1, 2), key, value, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return output, output.stride(), extras.lse

    check(attend, torch.randn(2, LENGTH, 4, 16), torch.randn(2, 2, LENGTH, 16), torch.randn(2, 2, LENGTH, 8))


def test_a_nan_behind_the_mask_spreads_as_in_eager():
    mask, (query, key, value) = mask_of(in_document), torch.randn(3, 2, 4, LENGTH, 16)
    value[0, 1, 299, 3] = key[1, 2, 5, 0] = torch.nan
    output = check(lambda *operands: flex_attention(*operands, block_mask=mask), query, key, value)
    assert output[0, 1, :, 3].isnan().all()


@pytest.mark.parametrize("length", [40, LENGTH])
def test_gradients_are_the_formulas_also_for_captured_tensors(length):
    mask, places = mask_of(in_document, length), torch.arange(length)
    sources = [tensor.clone().requires_grad_() for tensor in (*torch.randn(3, 2, 4, length, 16), torch.rand(4))]

    def attend(query, key, value, slopes):
        steep = slopes * 2
        return flex_attention(query, key, value, lambda s, _, h, i, j: 5 * (s / 5).tanh() + steep[h] * (j - i), mask)

    def formula(query, key, value, slopes):
        scores = 5 * (query @ key.mT / 20).tanh() + 2 * slopes[:, None, None] * (places - places[:, None])
        return scores.masked_fill(~in_document(0, 0, places[:, None], places), -torch.inf).softmax(-1) @ value

    got, want = (torch.autograd.grad(run(*sources).square().sum(), sources) for run in (blocking(attend), formula))
    assert_same(got, want, 1e-3)


def test_what_is_kept_for_the_backward_grows_linearly():
    def kept_bytes(length):
        mask, sizes = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device="cpu"), {}
        operands = [torch.randn(1, 2, length, 16, requires_grad=True) for _ in range(3)]

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        attend = blocking(lambda *operands: flex_attention(*operands, block_mask=mask))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            assert attend(*operands).requires_grad
        return sum(sizes.values())

    assert 0 < kept_bytes(2048) <= 4.2 * kept_bytes(512)


def test_a_changing_length_costs_one_recompile(counted):
    attend = blocking(lambda query, mask: flex_attention(query, query, query, block_mask=mask))
    for length in (270, 280, 290, 300):
        query, mask = torch.randn(2, 4, length, 16), mask_of(in_document, length)
        assert_same(attend(query, mask), flex_attention(query, query, query, block_mask=mask))
    assert counted().traces == 2


def test_autocast_gives_eagers_dtype():
    mask = mask_of(in_document)
    attend = torch.autocast("cpu")(lambda query: flex_attention(query, query, query, block_mask=mask))
    assert check(attend, torch.randn(2, 4, LENGTH, 16), tolerance=2e-2).dtype == torch.bfloat16


def test_a_compile_of_the_function_itself_is_stokers_on_the_cpu(counted):
    query = torch.randn(1, 2, 20, 16)
    assert_same(stoker.compile(flex_attention)(query, query, query), flex_attention(query, query, query))
    assert (counted().calls_compiled, counted().calls_eager) == (1, 0)


class Elsewhere(torch.Tensor):
    """Passes for a tensor on a GPU."""

    is_cpu = False


@pytest.mark.parametrize("writes", [False, True])
def test_elsewhere_it_is_a_call_to_the_original_that_sees_what_the_trace_did(monkeypatch, counted, writes):
    handed, state = [], {"reach": 1}

    def original(target, **_):
        handed.append(target)
        return lambda query, *args, **keywords: target(query.as_subclass(torch.Tensor), *args, **keywords)

    def attend(query, plain):
        if writes:
            state["reach"] = 3
        bias = plain.sin()[0, 0, :, 0]
        lift = and_masks(lambda b, h, i, j: bias[j] > 0, lambda b, h, i, j: i > j)
        output = flex_attention(query, plain, plain, lambda score, *place: score + lift(*place), mask)
        return output.as_subclass(torch.Tensor) * 2

    mask = mask_of(lambda b, h, i, j: (i - j).abs() <= state["reach"], 20)
    monkeypatch.setattr(_handover, "replaced_compile", original)
    monkeypatch.setattr(_handover, "_fused_flex_attention", _handover._fused_flex_attention.__wrapped__)
    plain = torch.randn(2, 4, 20, 16)
    notice.cache_clear()
    with pytest.warns(stoker.StokerWarning, match="flex_attention"), torch.no_grad():
        got = stoker.compile(attend, fullgraph=not writes, background=False)(plain.as_subclass(Elsewhere), plain)
    assert_same(got, attend(plain, plain))
    assert (handed, counted().graph_breaks > 0) == ([flex_attention], writes)
