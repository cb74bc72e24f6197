"""The QR and singular value decompositions."""

from __future__ import annotations

from typing import Self

from tinycore.ir.dtype import dtypes
from tinycore.tensor.arguments import ShapeError, fixed_size
from tinycore.tensor.losses import Losses
from tinycore.tensor.promotion import float_type
from tinycore.tensor.trace import recorder

_MOST_SWEEPS = 30  # the limit of LAPACK's one-sided Jacobi method, xGESVJ


def _next_seats(count: int) -> list[int]:
    """A round-robin tournament. Seat `i` meets seat `i + count // 2`; this says who takes each."""
    half = count // 2
    ring = [*range(1, half), *reversed(range(half, count))]
    taken_by = dict(zip(ring[1:] + ring[:1], ring))
    return [taken_by.get(seat, seat) for seat in range(count)]


class Factorizations(Losses):
    __slots__ = ()

    def _matrix_size(self, operation: str) -> tuple[int, int]:
        if self.ndim < 2:
            raise ShapeError(f"{operation} needs a matrix or a batch of them, not {self._shape}")
        return fixed_size(self._shape, -2, operation), fixed_size(self._shape, -1, operation)

    def _identities(self, rows: int, columns: int) -> Self:
        one = self.eye(rows, columns, self._dtype, self._device)
        return one.expand(*self._shape[:-2], rows, columns)

    def _flipped(self) -> Self:
        return self.transpose(-2, -1)

    def _diagonals(self) -> Self:
        return self.diagonal(0, -2, -1)

    def _scales(self) -> Self:
        """What to divide each matrix by, so that its squares neither overflow nor vanish."""
        largest = self.detach().abs().max((-2, -1), keepdim=True)
        return (largest > 0).where(largest, 1)

    def _only_changes(self) -> Self:
        """Zeros with the derivatives of this tensor."""
        return self - self.detach()

    def _reflected(self, normal: Self) -> Self:
        return (self - normal * (normal * self).sum(-2, keepdim=True)).contiguous()

    def _normal(self, rows: Self, step: Self) -> Self:
        """Of the mirror that clears column `step` below the diagonal, with LAPACK's choice of sign.

        Its squared length is 2, or 0 for the last row and for a column of zeros.
        """
        column = (rows >= step).where(self[..., step, None], 0)
        column = column / column._scales()
        head, squares = column[..., step, None, :], column.square().sum(-2, keepdim=True)
        idle = (squares == 0) | (step == rows.shape[0] - 1)
        length = idle.where(1, squares).sqrt()
        length = (head < 0).where(-length, length)
        normal = (rows == step).where(column + length, column)
        return idle.where(0, normal * (length * (length + head)).rsqrt()).contiguous()

    def _householder(self, width: int) -> tuple[Self, Self]:
        """The first `width` columns of Q, and R."""
        height, columns = self._matrix_size("qr")
        rows = self.arange(height, device=self._device).reshape(height, 1)
        # The step is data, so that all steps share their kernels.
        upper, normals, step = self, [], self._tensor(0).contiguous()
        for _ in range(min(height - 1, columns)):
            normals.append(upper._normal(rows, step))
            upper, step = upper._reflected(normals[-1]), (step + 1).contiguous()
        basis = self._identities(height, width)
        for normal in reversed(normals):
            basis = basis._reflected(normal)
        return basis, upper.triu()

    def qr(self) -> tuple[Self, Self]:
        """For each `m` by `n` matrix, an orthogonal `m` by `m` Q and an upper triangular R."""
        basis, upper = self._widened()._householder(self._matrix_size("qr")[0])
        dtype = float_type(self._dtype)
        return basis.cast(dtype).clone(), upper.cast(dtype).clone()

    def _rotated_pairs(self, length: int, seats: Self) -> tuple[Self, Self]:
        """Rotate pairs of rows until their first `length` columns are orthogonal, and reseat them.

        Also gives which pairs were turned.
        """
        precision = 2.0 ** -dtypes.finfo(self._dtype)[1]
        first, second = self.chunk(2, -2)
        a, b = first[..., :length], second[..., :length]
        aa, bb, ab = ((x * y).sum(-1, keepdim=True) for x, y in ((a, a), (b, b), (a, b)))
        skewed = ab.abs() > aa.sqrt() * bb.sqrt() * (precision * min(length**0.5, 8))
        turned = (skewed & (aa.minimum(bb) > precision**4)).contiguous()
        ratio = (bb - aa) / turned.where(2 * ab, 1)
        tangent = (ratio.abs() + (1 + ratio.square()).sqrt()).reciprocal()
        tangent = turned.where((ratio < 0).where(-tangent, tangent), 0)
        cosine = (1 + tangent.square()).rsqrt().contiguous()
        sine = (cosine * tangent).contiguous()
        both = (first * cosine - second * sine).cat(first * sine + second * cosine, dim=-2)
        return both[..., seats, :], turned

    def _jacobi(self) -> Self:
        """The right singular vectors of tall matrices, as columns in order, with no history."""
        height, width = self._matrix_size("svd")
        rows = self._flipped().cat(self._identities(width, width), dim=-1).detach()
        count = width + width % 2
        rows = rows.pad((0, 0, 0, count - width)).realize()
        seats = self._tensor(_next_seats(count))
        for _ in range(_MOST_SWEEPS if width > 1 else 0):
            busy = self._tensor(False)
            for _ in range(count - 1):
                rows, turned = rows._rotated_pairs(height, seats)
                busy = busy | turned
                rows.realize(busy)
            # After an idle sweep all are idle, so a capture, which goes on, gets the same result.
            if recorder() is None and not busy.any().item():
                break
        order = rows[..., :width, :height].square().sum(-1).argsort(descending=True)
        vectors = rows[..., :width, height:]
        return vectors.gather(-2, order.unsqueeze(-1).expand(vectors.shape))._flipped()

    def _with_derivatives(self, vectors: Self) -> Self:
        """The same right singular vectors, as a function of these matrices to third order.

        Each step of Ogita and Aishima's refinement (2018) doubles the orders that are right. Only
        its derivatives are kept, since its value would be rounding error.
        """
        for _ in range(2):
            images = self @ vectors
            products = images._flipped() @ images
            overlaps = (vectors._flipped() @ vectors)._only_changes()
            values = (products._diagonals() / (1 + overlaps._diagonals())).unsqueeze(-2)
            gaps = values - values._flipped()
            apart = (products._only_changes() - values * overlaps) / (gaps == 0).where(1, gaps)
            vectors = vectors + vectors @ (gaps == 0).where(overlaps * -0.5, apart)
        return vectors

    def _svd_of_tall(self, full_matrices: bool) -> tuple[Self, Self, Self]:
        height, width = self._matrix_size("svd")
        columns = height if full_matrices else width
        if width == 0:
            return self._identities(height, columns), self.sum(-2), self._identities(0, 0)
        scales = self._scales()
        scaled = self / scales
        right = scaled._with_derivatives(scaled._jacobi())
        # These columns are orthogonal, so R is diagonal. Q also fills in for those of length 0.
        left, upper = (scaled @ right)._householder(columns)
        lengths = upper._diagonals()
        negative = (lengths < 0).pad((0, columns - width)).unsqueeze(-2)
        values = lengths.abs() * scales.squeeze(-1)
        # Rounding may have put equal ones out of order.
        values = values.detach().cummin(-1)[0] + values._only_changes()
        return negative.where(-left, left), values, right._flipped()

    def svd(self, full_matrices: bool = True) -> tuple[Self, Self, Self]:
        """For each matrix, U, the falling singular values S, and Vh, with `U * S @ Vh` equal to it.

        U and Vh are square with `full_matrices`, and otherwise as narrow as S. The work begins at
        the call, since it iterates until it has converged.
        """
        height, width = self._matrix_size("svd")
        if height >= width:
            left, values, right = self._widened()._svd_of_tall(full_matrices)
        else:
            right, values, left = self._widened()._flipped()._svd_of_tall(full_matrices)
            left, right = left._flipped(), right._flipped()
        dtype = float_type(self._dtype)
        return left.cast(dtype).clone(), values.cast(dtype).clone(), right.cast(dtype).clone()
