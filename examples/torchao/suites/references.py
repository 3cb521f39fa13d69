import torch
from torch import Tensor
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated
from torchao.prototype.moe_training.utils import torch_to_3d_rowwise_float8_transpose_rhs
from torchao.prototype.mx_formats.mx_tensor import to_dtype
from torchao.prototype.mx_formats.utils import to_blocked


def blockwise_gemm(a: Tensor, b: Tensor, a_s: Tensor, b_s: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Multiplies `a`, with a scale for each 1 × 128 block, by `b`, with one for each 128 × 128 block."""
    left = a.float() * a_s.repeat_interleave(128, dim=1)
    right = b.float() * b_s.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)
    return (left @ right).to(out_dtype)


def rowwise_quant(hp_tensor: Tensor, round_scales_to_power_of_2: bool) -> tuple[Tensor, Tensor]:
    """Scales and casts with the two functions of torchao that the kernel fuses."""
    scales = tensor_to_scale(
        hp_tensor,
        torch.float8_e4m3fn,
        scaling_granularity=ScalingGranularity.AXISWISE,
        axiswise_dim=-1,
        round_scales_to_power_of_2=round_scales_to_power_of_2,
    )
    return to_fp8_saturated(hp_tensor.float() * scales, torch.float8_e4m3fn), scales


def expert_transpose_quant(hp_tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Calls torchao's reference, whose scales keep the reduced axis."""
    data, scales = torch_to_3d_rowwise_float8_transpose_rhs(hp_tensor)
    return data, scales.squeeze(1)


def mxfp8_dequant(e4m3_data: Tensor, e8m0_scales: Tensor, out_dtype: torch.dtype) -> Tensor:
    return to_dtype(e4m3_data, e8m0_scales, torch.float8_e4m3fn, 32, out_dtype)


def mx_block_rearrange(scale_tensor: Tensor) -> Tensor:
    """Calls torchao's reference, which flattens its result. Both pad the columns to a multiple of four."""
    return to_blocked(scale_tensor).view(-1, -(-scale_tensor.shape[1] // 4) * 4)
