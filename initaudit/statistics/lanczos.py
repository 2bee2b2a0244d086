"""Estimates a large matrix's effective rank from products with it, wherever its values lie.

The largest singular values come from subspace iteration, and the sums over the others from
stochastic Lanczos quadrature (Ubaru et al. 2017).
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from initaudit.model.dtypes import Array
from initaudit.model.tensor import Tensor
from initaudit.statistics.spectrum import GRAM_NOISE

#: With these the estimate lies within 5% of an SVD's, on flat, decaying and low-rank spectra.
LARGEST, ITERATIONS, PROBES, STEPS = 48, 2, 16, 24

Product = Callable[[Array], Array]


def _gram_times(tensor: Tensor, width: int, peak: float, vectors: Array) -> Array:
    """The smaller of W'W and WW' times the vectors, with W scaled to a peak of one."""
    step = max(tensor.chunk_size // width, 1)

    def blocks() -> Iterator[Array]:
        return (x.reshape(-1, width) for x in tensor.chunks(0, tensor.size, step * width))

    own = tensor.to_device(vectors.astype(f"f{max(tensor.dtype.itemsize, 4)}")) / peak
    with tensor.exact_arithmetic():
        if len(vectors) == width:
            parts = [sum((x @ own / peak).T @ x for x in blocks()).T]  # type: ignore[union-attr]
        else:
            inner = sum(own[i * step :][:step].T @ x for i, x in enumerate(blocks())) / peak
            parts = [x @ inner.T for x in blocks()]  # type: ignore[union-attr]
    return np.concatenate([tensor.to_host(part) for part in parts], dtype=np.float64)


def _quadrature(times: Product, start: Array, known: Array) -> tuple[Array, Array]:
    """Eigenvalues outside the ``known`` subspace, each with the number that it stands for."""
    basis, tridiagonal = list[Array](), np.zeros((PROBES, STEPS, STEPS))
    vectors = start
    for step in range(STEPS):
        vectors = vectors - known @ (known.T @ vectors)
        for earlier in reversed(basis):
            vectors -= earlier * (vectors * earlier).sum(0)
        norms = np.linalg.norm(vectors, axis=0)
        if step:
            tridiagonal[:, step, step - 1] = norms
        basis.append(vectors / np.where(norms > 0, norms, 1))
        vectors = times(basis[-1])
        tridiagonal[:, step, step] = (vectors * basis[-1]).sum(0)
    values, rotations = np.linalg.eigh(tridiagonal)
    counts = rotations[:, 0] ** 2 * (len(known) - LARGEST) / PROBES
    return values.reshape(-1), counts.reshape(-1)


def estimated_rank(tensor: Tensor, width: int, peak: float) -> float:
    """Of a finite matrix with rows of ``width``, whose largest magnitude is ``peak``."""
    times, side = partial(_gram_times, tensor, width, peak), min(width, tensor.size // width)
    random = np.random.default_rng(0)
    top = random.standard_normal((side, LARGEST))
    for _ in range(ITERATIONS):
        top = np.linalg.qr(times(top)).Q
    others, counts = _quadrature(times, random.choice([-1.0, 1.0], (side, PROBES)), top)
    squares = np.r_[np.linalg.eigvalsh(top.T @ times(top)), others]
    above_rounding = squares > GRAM_NOISE * squares.max()
    values, counts = np.sqrt(squares[above_rounding]), np.r_[[1] * LARGEST, counts][above_rounding]
    shares = values / (counts @ values)
    return float(np.exp(-(counts * shares) @ np.log(shares)))
