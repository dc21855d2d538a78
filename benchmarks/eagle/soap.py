"""The SOAP optimiser (arXiv 2409.11321): Adam, in the eigenbasis of a matrix's gradients.

It learns more from each token than Adam does, and tokens are what a CPU is short of.
"""

import torch
from torch import Tensor

_MOMENTUM_DECAY = 0.9
_SQUARES_DECAY = 0.99
_LONGEST_SIDE = 768  # a longer side of a matrix costs too much to rotate
_REFRESH_STEPS = 20


class Soap:
    """Updates one parameter, and owns its statistics. For a vector this is plain Adam."""

    def __init__(self, parameter: Tensor, weight_decay: float) -> None:
        self._parameter = parameter
        self._steps = 0
        is_matrix = parameter.dim() == 2
        self._weight_decay = weight_decay if is_matrix else 0.0
        # By axis: the gradients' covariance, and its eigenvectors as columns.
        self._covariances = {
            axis: torch.zeros(size, size)
            for axis, size in enumerate(parameter.shape)
            if is_matrix and size <= _LONGEST_SIDE
        }
        self._bases = {axis: torch.eye(len(matrix)) for axis, matrix in self._covariances.items()}
        # These two are kept in the eigenbasis.
        self._momentum = torch.zeros_like(parameter)
        self._squares = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the parameter's gradient, and clear it."""
        gradient = self._parameter.grad
        assert gradient is not None
        self._parameter.grad = None
        if self._steps % 2 == 0:
            for axis, covariance in self._covariances.items():
                rows = gradient.movedim(axis, 0)
                covariance.addmm_(rows, rows.T, beta=0.95, alpha=0.05)
        if self._steps % _REFRESH_STEPS == 0 or self._steps in (4, 10):
            self._refresh()
        self._steps += 1

        rotated = self._rotated(gradient)
        self._momentum.lerp_(rotated, 1 - _MOMENTUM_DECAY)
        self._squares.lerp_(rotated.square(), 1 - _SQUARES_DECAY)
        unbias = (1 - _SQUARES_DECAY**self._steps) ** 0.5 / (1 - _MOMENTUM_DECAY**self._steps)
        update = self._rotated_back(self._momentum / self._squares.sqrt().add_(1e-12))
        self._parameter.mul_(1 - rate * self._weight_decay)
        self._parameter.sub_(update, alpha=rate * unbias)

    def _refresh(self) -> None:
        """Find the eigenvectors anew, and carry Adam's statistics over to them."""
        for axis, covariance in self._covariances.items():
            basis = torch.linalg.eigh(covariance.double()).eigenvectors.float()
            change = self._bases[axis].T @ basis
            self._momentum = _along(axis, self._momentum, change)
            self._squares = _along(axis, self._squares, change.square())
            self._bases[axis] = basis

    def _rotated(self, matrix: Tensor) -> Tensor:
        for axis, basis in self._bases.items():
            matrix = _along(axis, matrix, basis)
        return matrix

    def _rotated_back(self, matrix: Tensor) -> Tensor:
        for axis, basis in self._bases.items():
            matrix = _along(axis, matrix, basis.T)
        return matrix


def _along(axis: int, matrix: Tensor, change: Tensor) -> Tensor:
    """Return the matrix with each of its vectors along `axis` multiplied by `change`."""
    return matrix @ change if axis else change.T @ matrix
