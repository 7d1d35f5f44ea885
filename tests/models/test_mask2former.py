import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from anysize.geometry import Window
from anysize.models.heads.mask2former import pixel_decoder, predictions
from anysize.models.heads.mask2former.head import Mask2FormerHead
from anysize.models.heads.mask2former.predictions import QueryField
from anysize.models.parts import FeatureSpec
from anysize.models.settings import LossSettings
from anysize.structures import IGNORE

USUAL = (4, 8, 16, 32)
TINY = {"queries": 8, "width": 32, "encoder_layers": 1, "encoder_ffn": 32, "decoder_layers": 3, "decoder_ffn": 32}


def make_head(strides=USUAL, **options):
    torch.manual_seed(0)
    return Mask2FormerHead(FeatureSpec((6,) * len(strides), strides, strides[-1]), 3, **TINY | options)


def make_batch(size, strides=USUAL, count=1):
    features = [torch.randn(count, 6, -(-size[0] // stride), -(-size[1] // stride)) for stride in strides]
    return features, torch.zeros(count, 3, *size), torch.randint(3, (count, *size))


def read_all(head, features, images):
    return torch.stack([field.read(Window.of(field.size)) for field in head.fields(features, images)])


def assert_trains(head, losses):
    assert all(loss.dtype == torch.float32 and loss.ndim == 0 and loss.isfinite() for loss in losses.values())
    sum(losses.values()).backward()
    assert [name for name, value in head.named_parameters() if value.grad is None] == []
    assert all(value.grad.isfinite().all() for value in head.parameters())


@pytest.mark.parametrize("size", [(1, 1), (3, 70), (45, 37)])
@pytest.mark.parametrize("strides", [USUAL, (1, 2, 4), (1, 2, 4, 8, 16), (2, *USUAL), (*USUAL, 64), (4, 8, 8, 8)])
def test_any_pyramid_and_size_gives_masks_at_stride_4_and_trains(strides, size):
    head = make_head(strides)
    features, images, labels = make_batch(size, strides)
    features = [planes.contiguous(memory_format=torch.channels_last) for planes in features]
    assert head(features).mask_logits().shape == (1, 8, -(-size[0] // 4), -(-size[1] // 4))
    scores = read_all(head, features, images)
    assert scores.shape == (1, 3, *size)
    assert (scores >= 0).all()
    assert_trains(head, head.losses(features, images, labels, LossSettings()))


@pytest.mark.parametrize(
    "options",
    [
        {"levels": 4, "encoder_points": 2},
        {"levels": 1, "mask_stride": 8},
        {"decoder_width": 16, "mask_width": 5, "pre_norm": True, "dropout": 0.1, "deep_supervision": False},
        {"queries": 2, "uncertain_share": 1.0, "oversample": 1.0},
        {"loss_points": 1, "uncertain_share": 0.0, "match_weights": (1, 0, 0)},
    ],
)
def test_unusual_options_train(options):
    head = make_head(**options)
    losses = head.losses(*make_batch((40, 33), count=2), LossSettings())
    assert_trains(head, losses)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close_and_trains(dtype):
    head = make_head(groups=4)
    features, images, labels = make_batch((64, 48), count=2)
    exact = read_all(head, features, images)
    with torch.autocast("cpu", dtype):
        features = [planes.to(dtype, memory_format=torch.channels_last) for planes in features]
        scores = read_all(head, features, images)
        losses = head.losses(features, images, labels, LossSettings())
    assert scores.dtype == torch.float32
    assert (scores - exact).abs().mean() < 0.02 * exact.mean()
    assert_trains(head, losses)


def test_a_batch_with_no_label_teaches_nothing():
    head = make_head()
    features, images, labels = make_batch((32, 32), count=2)
    losses = head.losses(features, images, torch.full_like(labels, IGNORE), LossSettings())
    assert_trains(head, losses)
    assert not any(value.grad.any() for value in head.parameters())


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_gives_a_loss_that_is_not_finite(value):
    features, images, labels = make_batch((32, 32), count=2)
    features[1][0, 0, 0, 0] = value
    assert not sum(make_head().losses(features, images, labels, LossSettings()).values()).isfinite()


def test_chunks_of_tokens_equal_one_pass(monkeypatch):
    head = make_head().eval()
    torch.nn.init.normal_(head.pixel_decoder.layers[0].self_attn.sampling_offsets.weight)
    features, images, _ = make_batch((70, 90), count=2)
    whole = read_all(head, features, images)
    monkeypatch.setattr(pixel_decoder, "TOKENS_AT_ONCE", 13)
    with torch.no_grad():
        torch.testing.assert_close(read_all(head, features, images), whole, atol=1e-4, rtol=0)


@given(st.data(), st.integers(1, 50), st.integers(1, 50), st.integers(1, 2000))
def test_any_window_equals_that_part_of_the_whole(data, height, width, at_once):
    torch.manual_seed(0)
    probabilities, masks = torch.rand(7, 3), 5 * torch.randn(7, -(-height // 4), -(-width // 4))
    enlarged = F.interpolate(masks[None], (height, width), mode="bilinear")[0]
    whole = torch.einsum("qk,qhw->khw", probabilities, enlarged.sigmoid())
    top, left = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
    window = Window(top, left, data.draw(st.integers(1, height - top)), data.draw(st.integers(1, width - left)))
    field = QueryField(probabilities, masks, (height, width))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predictions, "VALUES_AT_ONCE", at_once)
        torch.testing.assert_close(field.read(window), whole[:, *window.slices], atol=1e-4, rtol=0)
    assert field.memory_bytes == masks.nbytes + probabilities.nbytes


def test_it_learns_a_sample():
    head = make_head(groups=4)
    labels = torch.zeros(1, 32, 32, dtype=torch.int64)
    labels[:, 8:24, 4:16], labels[:, 16:, 20:], labels[:, :4] = 1, 2, IGNORE
    features, images, _ = make_batch((32, 32))
    optimizer = torch.optim.AdamW(head.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        sum(head.losses(features, images, labels, LossSettings()).values()).backward()
        optimizer.step()
    assert (read_all(head, features, images).argmax(dim=1) == labels)[labels != IGNORE].float().mean() > 0.97


@pytest.mark.parametrize(
    ("options", "message"),
    [({"width": 48}, "multiple of groups"), ({"decoder_width": 20}, r"decoder_width \(20\).*decoder_heads")],
)
def test_widths_that_do_not_divide_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make_head(**options)


@pytest.mark.parametrize(("size", "count"), [((20, 20), 1), ((20, 90), 2), ((70, 90), 2)])
def test_the_memory_layout_does_not_change_gradients(size, count):
    features, images, labels = make_batch(size, count=count)
    gradients = []
    for layout in (torch.contiguous_format, torch.channels_last):
        head = make_head(groups=4).to(memory_format=layout)
        arranged = [planes.to(memory_format=layout) for planes in features]
        sum(head.losses(arranged, images, labels, LossSettings()).values()).backward()
        gradients.append(torch.cat([value.grad.flatten() for value in head.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()
