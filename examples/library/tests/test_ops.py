import pytest
import tinyops
import torch
import torch.nn.functional as F


def plain_rms_norm(x, weight, eps=1e-6):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("cols", [16, 32, 100])
def test_rms_norm(device, cols, dtype):
    norm = tinyops.RMSNorm(cols).to(device, dtype)
    torch.nn.init.normal_(norm.weight)
    x = torch.randn(3, cols, device=device, dtype=dtype, requires_grad=True)
    x_ref, weight = x.detach().clone().requires_grad_(), norm.weight.detach().clone().requires_grad_()
    y, y_ref = norm(x), plain_rms_norm(x_ref, weight)
    torch.testing.assert_close(y, y_ref)
    dy = torch.randn_like(y)
    y.backward(dy)
    y_ref.backward(dy)
    torch.testing.assert_close(x.grad, x_ref.grad, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("cols", [50, 60, 300])
def test_kl_div(device, cols):
    log_q, p = torch.randn(4, cols, device=device).log_softmax(-1), torch.randn(4, cols, device=device).softmax(-1)
    assert torch.allclose(tinyops.kl_div(log_q, p), F.kl_div(log_q, p, reduction="none").sum(-1), atol=0.1)


def test_write_pages(device):
    cache, values = torch.randn(8, 16, device=device), torch.randn(3, 16, device=device)
    pages = torch.randperm(8, device=device)[:3]
    expected = cache.clone()
    expected[pages] = values
    tinyops.write_pages(cache, pages, values)
    assert torch.equal(cache, expected)


def test_rotating_keeps_the_length(device):
    x = torch.randn(5, 64, device=device)
    assert tinyops.rotate_pairs(x, 0.3).norm().item() == pytest.approx(x.norm().item(), rel=1e-4)
