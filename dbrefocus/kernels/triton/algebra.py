"""Triton kernels for the per-frequency complex linear algebra.

The right operand is read as a real matrix of interleaved real and imaginary parts, in whole cache
lines. It is multiplied separately by the real and the imaginary part of the left operand, which may
have any strides and be lazily conjugated. Products use three-pass TF32 on the tensor cores; a
single pass has an error of about 1e-3.

An output tile has `ROWS` rows of `FLOATS` floats, and the inner dimension advances by `INNER`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

# Of sixteen tile configurations timed on an H100, the fastest with no register spills. More rows
# were always slower. Without `maxnreg` the assembler may spill, to raise occupancy.
_COMMON_TILE = {"ROWS": 16, "INNER": 16, "num_warps": 2, "num_stages": 2, "maxnreg": 255}
MATMUL_TILE = _COMMON_TILE | {"FLOATS": 64}
GUIDANCE_TILE = _COMMON_TILE | {"FLOATS": 32}


@triton.jit
def _load_left_tile(
    matrix: Value,
    rows: Value,
    columns: Value,
    n_rows: Value,
    n_columns: Value,
    row_stride: Value,
    column_stride: Value,
) -> tuple[Value, ...]:
    """Return the real and the imaginary part of a tile, zero outside the matrix."""
    pointers = matrix + rows[:, None] * row_stride + columns[None, :] * column_stride
    mask = (rows[:, None] < n_rows) & (columns[None, :] < n_columns)
    return tl.load(pointers, mask, 0.0), tl.load(pointers + 1, mask, 0.0)


@triton.jit
def _locate_tile(rows: Value, floats: Value, n_rows: Value, n_floats: Value) -> tuple[Value, ...]:
    """Return the offsets and the bounds mask of a tile in a contiguous interleaved matrix."""
    mask = (rows[:, None] < n_rows) & (floats[None, :] < n_floats)
    return rows[:, None] * n_floats + floats[None, :], mask


@triton.jit
def _multiply_by_i(tile: Value, ROWS: tl.constexpr, FLOATS: tl.constexpr) -> Value:
    real, imag = tl.split(tl.reshape(tile, (ROWS, FLOATS // 2, 2)))
    return tl.reshape(tl.join(-imag, real), (ROWS, FLOATS))


@triton.jit
def _compute_product_tile(
    a: Value,
    b: Value,
    rows: Value,
    floats: Value,
    m: Value,
    n_floats: Value,
    k: Value,
    a_row_stride: Value,
    a_inner_stride: Value,
    a_sign: Value,
    ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
    INNER: tl.constexpr,
) -> Value:
    """Return one tile of the product of `a` (m, k) and `b`. `a_sign` = −1 conjugates `a`."""
    real_sum = tl.zeros((ROWS, FLOATS), tl.float32)
    imag_sum = tl.zeros((ROWS, FLOATS), tl.float32)
    for start in range(0, k, INNER):
        inner = start + tl.arange(0, INNER)
        a_real, a_imag = _load_left_tile(a, rows, inner, m, k, a_row_stride, a_inner_stride)
        offsets, mask = _locate_tile(inner, floats, k, n_floats)
        b_tile = tl.load(b + offsets, mask, 0.0)
        real_sum = tl.dot(a_real, b_tile, real_sum, input_precision="tf32x3")
        imag_sum = tl.dot(a_imag, b_tile, imag_sum, input_precision="tf32x3")
    return real_sum + a_sign * _multiply_by_i(imag_sum, ROWS, FLOATS)


@triton.jit
def matmul_kernel(
    a_ptr: Value,
    b_ptr: Value,
    out_ptr: Value,
    m: Value,
    n_floats: Value,
    k: Value,
    n_bins: Value,
    a_bin_stride: Value,
    a_row_stride: Value,
    a_inner_stride: Value,
    a_sign: Value,
    ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Compute one output tile. A matrix's tiles are adjacent in the grid, for cache reuse."""
    n_column_tiles = tl.cdiv(n_floats, FLOATS)
    n_row_tiles = tl.cdiv(m, ROWS)
    program = tl.program_id(0)
    matrix = (program // (n_column_tiles * n_row_tiles)).to(tl.int64)
    rows = program // n_column_tiles % n_row_tiles * ROWS + tl.arange(0, ROWS)
    floats = program % n_column_tiles * FLOATS + tl.arange(0, FLOATS)
    a = a_ptr + matrix % n_bins * a_bin_stride
    b = b_ptr + matrix * k * n_floats
    tile = _compute_product_tile(
        a,
        b,
        rows,
        floats,
        m,
        n_floats,
        k,
        a_row_stride,
        a_inner_stride,
        a_sign,
        ROWS,
        FLOATS,
        INNER,
    )
    offsets, mask = _locate_tile(rows, floats, m, n_floats)
    tl.store(out_ptr + matrix * m * n_floats + offsets, tile, mask)


@triton.jit
def guidance_kernel(
    h_ptr: Value,
    x_ptr: Value,
    y_ptr: Value,
    out_ptr: Value,
    energy_ptr: Value,
    n_bins: Value,
    n_transmits: Value,
    n_elements: Value,
    n_floats: Value,
    ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Compute one tile of receivers at one frequency. The residual is never written to memory."""
    n_column_tiles = tl.cdiv(n_floats, FLOATS)
    program = tl.program_id(0)
    matrix = (program // n_column_tiles).to(tl.int64)
    floats = program % n_column_tiles * FLOATS + tl.arange(0, FLOATS)
    h = h_ptr + matrix % n_bins * n_transmits * n_elements * 2
    y = y_ptr + matrix % n_bins * n_transmits * n_floats
    x = x_ptr + matrix * n_elements * n_floats
    out = out_ptr + matrix * n_elements * n_floats
    energy = tl.zeros((ROWS, FLOATS), tl.float32)
    for first_transmit in range(0, n_transmits, ROWS):
        transmits = first_transmit + tl.arange(0, ROWS)
        y_offsets, y_mask = _locate_tile(transmits, floats, n_transmits, n_floats)
        measured = tl.load(y + y_offsets, y_mask, 0.0)
        residual = measured - _compute_product_tile(
            h,
            x,
            transmits,
            floats,
            n_transmits,
            n_floats,
            n_elements,
            2 * n_elements,
            2,
            1.0,
            ROWS,
            FLOATS,
            INNER,
        )
        energy += residual * residual
        minus_i_residual = -_multiply_by_i(residual, ROWS, FLOATS)
        for first_element in range(0, n_elements, INNER):
            elements = first_element + tl.arange(0, INNER)
            h_real, h_imag = _load_left_tile(
                h, elements, transmits, n_elements, n_transmits, 2, 2 * n_elements
            )
            out_offsets, out_mask = _locate_tile(elements, floats, n_elements, n_floats)
            tile = tl.dot(h_real, residual, input_precision="tf32x3")
            tile = tl.dot(h_imag, minus_i_residual, tile, input_precision="tf32x3")
            if first_transmit > 0:  # the output starts uninitialised
                tile += tl.load(out + out_offsets, out_mask, 0.0)
            tl.store(out + out_offsets, tile, out_mask)
        tl.debug_barrier()  # other threads read these tiles back in the next pass
    tl.store(energy_ptr + program, tl.sum(energy))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the complex64 product of `a` (frequency, m, k) and `b` (..., frequency, k, n)."""
    n_bins, m, k = a.shape
    n = b.shape[-1]
    _check_operands(b.shape[-3:] == (n_bins, k, n), a=a, b=b)
    out = b.new_empty(*b.shape[:-2], m, n)
    a_floats, a_sign = _view_stored_floats(a)
    n_tiles = triton.cdiv(m, MATMUL_TILE["ROWS"]) * triton.cdiv(2 * n, MATMUL_TILE["FLOATS"])
    n_programs = b.shape[:-2].numel() * n_tiles
    sizes = m, 2 * n, k, n_bins
    with torch.cuda.device_of(out):
        operands = a_floats, _to_contiguous_floats(b), _to_contiguous_floats(out)
        matmul_kernel[n_programs,](*operands, *sizes, *a_floats.stride()[:3], a_sign, **MATMUL_TILE)
    return out


def guidance(h: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return Hᴴ(y − Hx) and each sample's ‖y − Hx‖. See `reference.guidance`."""
    n_bins, n_transmits, n_elements = h.shape
    n_receivers = x.shape[-1]
    expected_shapes = (n_bins, n_elements, n_receivers), (n_bins, n_transmits, n_receivers)
    _check_operands((x.shape[1:], y.shape) == expected_shapes, h=h, x=x, y=y)
    out = x.new_empty(x.shape)
    n_column_tiles = triton.cdiv(2 * n_receivers, GUIDANCE_TILE["FLOATS"])
    energy = x.new_empty(len(x), n_bins * n_column_tiles, dtype=torch.float32)
    sizes = n_bins, n_transmits, n_elements, 2 * n_receivers
    with torch.cuda.device_of(out):
        operands = [_to_contiguous_floats(tensor) for tensor in (h, x, y, out)]
        guidance_kernel[energy.numel(),](*operands, energy, *sizes, **GUIDANCE_TILE)
    return out, energy.sum(dim=1).sqrt()


def _to_contiguous_floats(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj().contiguous())


def _view_stored_floats(values: Tensor) -> tuple[Tensor, float]:
    """Return the stored floats with no copy, and the sign to apply to their imaginary parts."""
    if values.is_conj():
        return torch.view_as_real(values.conj()), -1.0
    return torch.view_as_real(values), 1.0


def _check_operands(shapes_match: bool, **operands: Tensor) -> None:
    if not shapes_match or any(operand.dtype != torch.cfloat for operand in operands.values()):
        actual = ", ".join(
            f"{name} {operand.dtype} {tuple(operand.shape)}" for name, operand in operands.items()
        )
        raise ValueError(f"operands must be complex64 with matching shapes, got {actual}")
