"""What calibration needs to know of a layer's inputs, and the least-squares problem that it defines."""

import torch
from torch import Tensor

# Added to the Hessian's diagonal, as fractions of its mean and of each entry.
_DAMPING = 0.015
_SHRINKAGE = 1.0
_STRIP = 192


class Moments:
    """Sums over tokens of the inputs that a layer meets in the quantized model.

    The layer is to give the dense model's outputs from those inputs, and so undo the error made before it.
    """

    def __init__(self, in_features: int, device: torch.device) -> None:
        self.tokens = 0
        self._gram = torch.zeros(in_features, in_features, dtype=torch.float32, device=device)
        self._drift: Tensor | None = None
        self._wanted: Tensor | None = None

    def add(self, inputs: Tensor, dense_inputs: Tensor | None = None) -> None:
        """`[tokens, in]` each, in float32. Without `dense_inputs`, the layer keeps its own function."""
        self.tokens += len(inputs)
        # The Hessian is symmetric, so only the strips of its lower triangle are summed.
        for start in range(0, inputs.shape[1], step := max(_STRIP, inputs.shape[1] // 8)):
            stop = start + step
            self._gram[start:stop, :stop].addmm_(inputs[:, start:stop].T, inputs[:, :stop])
        if dense_inputs is not None:
            self._drift = _add_product(self._drift, inputs, dense_inputs - inputs)

    def add_outputs(self, inputs: Tensor, outputs: Tensor) -> None:
        """In place of `add`, for one layer whose wanted outputs `[tokens, out]` are known, less its bias."""
        self.add(inputs)
        self._wanted = _add_product(self._wanted, inputs, outputs)

    def problem(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """`(target, hessian)`: the best quantized weight is nearest to `target` in the Hessian's metric.

        Damping pulls toward the layer's own weight, which settles all that the inputs leave open: dead
        channels, and directions that too few tokens never took.
        """
        gram = self._gram.tril() + self._gram.tril(-1).T
        sums = [part for part in (gram, self._drift, self._wanted) if part is not None]
        if not all(part.isfinite().all() for part in sums):
            raise ValueError(
                "its inputs on the calibration text are not finite; if the model overflows in float16, "
                "load it in bfloat16 or float32"
            )
        weight, energy = weight.float(), gram.diagonal()
        if not (unit := float(energy.double().mean())):
            return weight, torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        hessian = gram / unit
        # The fewer tokens there are for each input, the more of the correlations is chance.
        scarcity = len(gram) / self.tokens
        hessian.diagonal().mul_(1 + _SHRINKAGE * scarcity).add_(_DAMPING * max(1, scarcity))
        if self._wanted is not None:
            pull = (self._wanted - gram @ weight.T) / unit
            return weight + torch.cholesky_solve(pull, cholesky(hessian)).T, hessian
        if self._drift is not None:
            return weight + weight @ torch.cholesky_solve(self._drift / unit, cholesky(hessian)).T, hessian
        return weight, hessian


def cholesky(hessian: Tensor) -> Tensor:
    """The lower factor. If float32's rounding outweighs the damping, the Hessian is damped more, in place."""
    for retry in range(8):
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return factor
        hessian.diagonal().add_(_DAMPING * 4**retry)
    raise ValueError("the Hessian of its inputs is not positive definite, however much it is damped")


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left.T @ right if total is None else total.addmm_(left.T, right)
