"""Settings that are a number or a one-element tensor, which a kernel reads on its device."""

from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import get_compute_dtype


def split_scalar(name: str, value: float | Tensor, like: Tensor) -> tuple[float, Tensor | None]:
    """`value` as an op's two arguments: a number, and a tensor that overrides the number."""
    if not isinstance(value, Tensor):
        checks.check_numbers(**{name: value})
        return value, None
    if value.numel() != 1:
        raise ValueError(f"{name} must be one number, got shape {tuple(value.shape)}")
    return 1.0, value.reshape(()).to(like.device, get_compute_dtype(like))


def check_positive_scalar(
    name: str, number: float, tensor: Tensor | None, like: Tensor
) -> float | Tensor:
    """Check the two arguments from `split_scalar`, and return the one that applies."""
    if tensor is None:
        checks.check_positive(name, number)
        return number
    checks.check_tensor_spec(name, tensor, (), get_compute_dtype(like), like)
    if tensor.is_cpu and checks.can_read_values.get():  # on a GPU the host would have to wait
        checks.check_positive(name, tensor.item())
    return tensor
