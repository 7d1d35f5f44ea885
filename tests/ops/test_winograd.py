import pytest
import torch
import torch.nn.functional as F

from anysize.ops.winograd import WINOGRAD_KERNELS, conv3x3


def assert_near(result, expected):
    assert (result - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize(
    ("size", "inputs", "outputs", "relu"),
    [((32, 32), 32, 32, True), ((33, 47), 48, 32, False), ((1, 1101), 144, 64, True), ((1030, 2), 32, 80, False)],
)
def test_it_is_the_convolution(size, inputs, outputs, relu):
    torch.manual_seed(0)
    planes, weight, bias = torch.randn(2, inputs, *size), torch.randn(outputs, inputs, 3, 3), torch.randn(outputs)
    expected = F.conv2d(planes.double(), weight.double(), bias.double(), padding=1)
    with torch.no_grad():
        assert WINOGRAD_KERNELS.choose(planes) is not None
        assert_near(conv3x3(planes, weight, bias, relu=relu), expected.relu() if relu else expected)


@pytest.mark.parametrize(("count", "size"), [(2, (35, 30)), (37, (7, 14)), (1, (70, 66))])
def test_its_gradients_are_the_convolution_s(count, size):
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((count, 32, *size), (48, 32, 3, 3), (48,))]
    uneven = torch.randn(count, 48, *size)
    expected = torch.autograd.grad(F.conv2d(*(value.double() for value in given), padding=1), given, uneven.double())
    for gradient, wanted in zip(torch.autograd.grad(conv3x3(*given), given, uneven), expected, strict=True):
        assert_near(gradient, wanted)


def test_a_relu_does_not_hide_what_is_not_a_number():
    planes = torch.zeros(1, 32, 32, 32)
    planes[0, 3, 9, 9] = float("nan")
    with torch.no_grad():
        assert conv3x3(planes, torch.ones(32, 32, 3, 3), relu=True)[0, :, 9, 9].isnan().all()
