"""The specification of every kernel: unoptimised implementations, evaluated in float64."""

import math
from collections.abc import Iterator
from itertools import combinations_with_replacement, product

import torch
from torch import Tensor

from dbrefocus.kernels.descent import ABSOLUTE_RIDGE, RELATIVE_RIDGE
from dbrefocus.kernels.slab import Slab
from dbrefocus.kernels.table import FRACTION_BITS, TravelTable, build_pair_indices


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the product of `a` (frequency, m, k) and `b` (..., frequency, k, n)."""
    return a.to(torch.cdouble) @ b.to(torch.cdouble)


def guidance(h: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return Hᴴ(y − Hx), shaped like `x`, and the norm ‖y − Hx‖ of each sample.

    Args:
        h: The encoding matrices, (frequency, transmit, element).
        x: Multistatic spectra, (sample, frequency, element, receiver).
        y: The measured spectra, (frequency, transmit, receiver).
    """
    residual = y.to(torch.cdouble) - matmul(h, x)
    return matmul(h.mH, residual), torch.linalg.vector_norm(residual, dim=(1, 2, 3))


def pseudoinverse(h: Tensor, damping: Tensor) -> Tensor:
    """Return (HᴴH + damping²·I)⁻¹Hᴴ for each frequency. `damping` is (frequency,) and positive."""
    left, singular_values, right = torch.linalg.svd(h.to(torch.cdouble), full_matrices=False)
    gain = singular_values / (singular_values**2 + damping.double()[:, None] ** 2)
    return right.mH * gain[:, None] @ left.mH


def smooth(values: Tensor, width: float) -> Tensor:
    """Return the Gaussian-weighted moving average of the 3-D `values` along axis 1.

    `width` is the standard deviation in samples. The window's radius is `int(2.5 * width) + 1`,
    and its weights are renormalised at the edges.
    """
    position = torch.arange(values.shape[1], dtype=torch.float64, device=values.device)
    offset = position[:, None] - position
    radius = int(2.5 * width) + 1
    weight = torch.exp(-0.5 * (offset / width) ** 2) * (offset.abs() <= radius)
    return weight / weight.sum(dim=1, keepdim=True) @ values.double()


def descend(
    basis: Tensor,
    echoes: Tensor,
    weighted: Tensor,
    variance: Tensor,
    frame_weight: float,
    in_step: bool,
) -> None:
    """Take the step in the span of `basis` that minimises ‖y − Ax‖²_W + Σ|x|²/variance, in place.

    Complex values are stored as interleaved real and imaginary floats.

    Args:
        basis: (frame, 3, float): a new search direction, the previous step and the solution x.
        echoes: (frame, 4, float): A applied to each row of `basis`, then the residual y − Ax.
        weighted: W applied to each row of `echoes`.
        variance: The prior variance, (pixel,).
        frame_weight: A scalar factor on the data term.
        in_step: Whether all frames use the same three coefficients.
    """
    data_products = frame_weight * weighted[:, :3].double() @ echoes.double().mT
    prior_products = basis.double() / variance.repeat_interleave(2) @ basis.double().mT
    gram = data_products[..., :3] + prior_products
    right_hand_side = data_products[..., 3] - prior_products[..., 2]
    if in_step:
        gram = gram.sum(dim=0, keepdim=True)
        right_hand_side = right_hand_side.sum(dim=0, keepdim=True)
    gram.diagonal(dim1=1, dim2=2).mul_(1 + RELATIVE_RIDGE).add_(ABSOLUTE_RIDGE)
    coefficients = torch.linalg.solve(gram, right_hand_side)
    for rows in (basis, echoes, weighted):
        step = coefficients[:, None] @ rows[:, :3].double()
        rows[:, 1:2] = step
        rows[:, 2:3] += step
        rows[:, 3:] -= step


def spectrum(signal: Tensor, length: int, bins: Tensor | None) -> Tensor:
    """Return the unitary DFT of `signal` along fast time, as (batch, bin, row, receiver).

    Args:
        signal: (batch, row, sample, receiver), real or complex.
        length: The DFT length, to which `signal` is zero-padded.
        bins: The bin indices to return. `None` selects every bin of a complex signal, and the
            non-negative frequencies of a real one.
    """
    dft_matrix = _build_dft_matrix(
        length, bins, signal.shape[2], signal.is_complex(), signal.device
    )
    return torch.einsum("fs,bksr->bfkr", dft_matrix, signal.to(torch.cdouble))


def signal(
    spectrum: Tensor, length: int, bins: Tensor | None, n_samples: int, is_complex: bool
) -> Tensor:
    """Return the first `n_samples` of the inverse of `spectrum`, which is zero outside `bins`.

    The result is (batch, row, sample, receiver), and is real unless `is_complex`.
    """
    dft_matrix = _build_dft_matrix(length, bins, n_samples, is_complex, spectrum.device).conj()
    if not is_complex:
        # Every bin but DC and Nyquist also represents its negative frequency.
        if bins is None:
            bins = torch.arange(len(dft_matrix), device=dft_matrix.device)
        multiplicity = 1 + (2 * bins % length != 0)
        dft_matrix = dft_matrix * multiplicity[:, None]
    samples = torch.einsum("fs,bfkr->bksr", dft_matrix, spectrum.to(torch.cdouble))
    return samples if is_complex else samples.real


def echo(slab: Slab, weights: Tensor | None, images: Tensor) -> Tensor:
    """Return the echo spectra of `images` at the elements. `Slab` defines the model and shapes."""
    table = slab.travel_table
    pixel_values = images[:, slab.pixel_indices] * (slab.pixel_indices >= 0)
    pixel_values = pixel_values.flatten(2).flatten(0, 1)
    trace_shape = len(pixel_values), table.n_traces, slab.trace_length
    traces = scatter(table, pixel_values, pixel_values.new_empty(trace_shape, dtype=torch.cdouble))

    pair_spectra = torch.fft.fft(traces)[..., slab.trace_bins] * slab.bin_gains
    pair_spectra = pair_spectra.view(len(images), len(slab.interpolation_matrix), -1, slab.n_bins)
    pair_spectra = pair_spectra[:, :, build_pair_indices(table.n_elements, images.device)]

    transmit_response, receive_response = _compute_responses(slab, weights)
    skeleton_spectra = torch.einsum("pikf,bpijf->bpjkf", transmit_response, pair_spectra)
    echoes = torch.einsum("pjef,bpjkf->bekf", receive_response, skeleton_spectra)
    if weights is not None:
        return echoes
    transmit_elements, receive_elements = torch.triu_indices(slab.n_elements, slab.n_elements)
    return echoes[:, receive_elements, transmit_elements]


def echo_adjoint(slab: Slab, weights: Tensor | None, echoes: Tensor, images: Tensor) -> Tensor:
    """Write the adjoint of `echo` over the slab's pixels of `images`, and return `images`."""
    with torch.enable_grad():
        zeros = torch.zeros_like(images, dtype=torch.cdouble, requires_grad=True)
        (adjoint,) = torch.autograd.grad(echo(slab, weights, zeros), zeros, echoes.to(zeros))
    pixel_indices = slab.pixel_indices[slab.pixel_indices >= 0]
    images[:, pixel_indices] = adjoint[:, pixel_indices].to(images)
    return images


def scatter(table: TravelTable, image: Tensor, out: Tensor) -> Tensor:
    """Overwrite and return `out` (batch, trace, sample): the traces of `image` (batch, pixel)."""
    traces = torch.zeros_like(out, dtype=torch.cdouble)
    for trace, pixels, sample, weight in _iterate_taps(table, out.shape[2]):
        traces[:, trace].index_add_(1, sample, image[:, pixels] * weight)
    return out.copy_(traces)


def delay_and_sum(table: TravelTable, traces: Tensor) -> Tensor:
    """Return the adjoint of `scatter`: an image (batch, pixel) from (batch, trace, sample)."""
    image = traces.new_zeros(len(traces), table.n_pixels, dtype=torch.cdouble)
    for trace, pixels, sample, weight in _iterate_taps(table, traces.shape[2]):
        image[:, pixels] += traces[:, trace, sample] * weight.conj()
    return image


def sum_by_element(table: TravelTable, traces: Tensor) -> Tensor:
    """Return each element's contribution to `delay_and_sum`, as (element, pixel).

    Each pair's term is added to both of its elements. `table` must have one patch, and `traces` a
    batch size of 1.
    """
    sums = traces.new_zeros(table.n_elements, table.n_pixels, dtype=torch.cdouble)
    pairs = torch.triu_indices(table.n_elements, table.n_elements).T.tolist()
    for trace, _, sample, weight in _iterate_taps(table, traces.shape[2]):
        for element in pairs[trace]:
            sums[element] += traces[0, trace, sample] * weight.conj()
    return sums


def _build_dft_matrix(
    length: int, bins: Tensor | None, n_samples: int, is_complex: bool, device: torch.device
) -> Tensor:
    """Return part of the unitary DFT matrix of size `length`, as (bin, sample)."""
    if bins is None:
        bins = torch.arange(length if is_complex else length // 2 + 1, device=device)
    exponents = bins[:, None] * torch.arange(n_samples, device=device)
    return torch.exp(-2j * math.pi / length * exponents.double()) / math.sqrt(length)


def _compute_responses(slab: Slab, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the transmit and receive responses of the skeleton elements.

    Both are (half and patch, skeleton element, transmit or element, bin).
    """
    coefficients = slab.interpolation_matrix[:, : slab.n_elements].double().mT[..., None]
    receive_response = coefficients * slab.compute_delay_phasors().to(torch.cdouble)[:, None]
    transmit_response = receive_response if weights is None else weights.to(receive_response)
    return transmit_response, receive_response


def _iterate_taps(
    table: TravelTable, n_samples: int
) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """Yield both linear-interpolation taps of each trace.

    A tap is the trace index, the pixels of its patch, and each pixel's sample index and weight.
    """
    delay = table.delay.transpose(2, 3).flatten(1, 2).double() / 2**FRACTION_BITS
    weight = table.weight.transpose(2, 3).flatten(1, 2).to(torch.cdouble)
    n_patches, _, n_pixels = delay.shape
    pairs = combinations_with_replacement(range(table.n_elements), 2)
    for trace, (patch, (transmit, receive)) in enumerate(product(range(n_patches), pairs)):
        position = delay[patch, transmit] + delay[patch, receive] + table.first_sample
        pixels = slice(patch * n_pixels, (patch + 1) * n_pixels)
        pair_weight = weight[patch, [transmit, receive]].prod(dim=0)
        for sample in (position.floor(), position.floor() + 1):
            tap_weight = (1 - (position - sample).abs()) * (sample >= 0) * (sample < n_samples)
            yield trace, pixels, sample.clamp(0, n_samples - 1).long(), pair_weight * tap_weight
