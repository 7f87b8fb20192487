"""Forward and backward passes of one multilayer perceptron.

``work`` has a shape of (rows, width), which sets how many rows a pass takes at once, and is used as flat memory. Each
layer owns two blocks of it, of shape (rows, outputs): its outputs, and its activation's slopes. The backward pass turns
the slopes into the gradient at the layer's pre-activations, and overwrites the outputs. A block for one weight matrix
comes last.
"""

import numpy as np
from numba import carray

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import elementary as fn
from sb3_ppo_variants.engines.fused.kernels.elementary import ONE, ZERO
from sb3_ppo_variants.engines.fused.kernels.jit import address, formula, helper, transpose_tile

_TILE, _BAND = 8, 32
formula(at.padded)


@helper
def _weight(flat: np.ndarray, layer: np.ndarray) -> np.ndarray:
    start, n_outputs, n_inputs = int(layer[at.WEIGHT_OFFSET]), int(layer[at.N_OUTPUTS]), int(layer[at.N_INPUTS])
    return carray(address(flat, start), (n_outputs, n_inputs))


@helper
def _bias(flat: np.ndarray, layer: np.ndarray) -> np.ndarray:
    return carray(address(flat, int(layer[at.BIAS_OFFSET])), int(layer[at.N_OUTPUTS]))


@helper
def _flat(matrix: np.ndarray) -> np.ndarray:
    return carray(address(matrix, 0), matrix.size)


@helper
def _block(work: np.ndarray, layer: np.ndarray, rows: int, which: int) -> np.ndarray:
    width = int(layer[at.N_OUTPUTS])
    start = rows * (int(layer[at.WORK_OFFSET]) + which * at.padded(width))
    return carray(address(work, start), (rows, width))


@helper
def _spare(work: np.ndarray, n_rows: int, n_columns: int) -> np.ndarray:
    return carray(address(work, work.size - at.padded(n_rows * n_columns)), (n_rows, n_columns))


@helper
def _transposed(matrix: np.ndarray, work: np.ndarray) -> np.ndarray:
    height, width = matrix.shape
    target = _spare(work, width, height)
    tiled_height, tiled_width = height - height % _TILE, width - width % _TILE
    # In bands, so that each cache line of the target is written whole before the next.
    for band in range(0, tiled_height, _BAND):
        for j in range(0, tiled_width, _TILE):
            for i in range(band, min(band + _BAND, tiled_height), _TILE):
                transpose_tile(address(matrix, i * width + j), width, address(target, j * height + i), height)
    for j in range(width):
        for i in range(tiled_height if j < tiled_width else 0, height):
            target[j, i] = matrix[i, j]
    return target


@helper
def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, piece: int) -> None:
    for start in range(0, len(left), piece):
        np.dot(left[start : start + piece], right, out[start : start + piece])


@helper
def _small_piece(layer: np.ndarray, right: np.ndarray) -> int:
    """How many rows times ``right`` make a small product, or 0 if too few do."""
    rows = int(layer[at.SMALL_PRODUCT]) // right.size
    return rows - rows % 4 if rows >= at.FEWEST_ROWS else 0


@helper
def inputs_of_last(layers: np.ndarray, features: np.ndarray, work: np.ndarray) -> np.ndarray:
    return outputs_of(work, layers[-2], len(features)) if len(layers) > 1 else features


@helper
def outputs_of(work: np.ndarray, layer: np.ndarray, rows: int) -> np.ndarray:
    return _block(work, layer, rows, 0)


@helper
def slopes_of(work: np.ndarray, layer: np.ndarray, rows: int) -> np.ndarray:
    return _block(work, layer, rows, 1)


@helper
def activate(activation: int, parameter: np.float32, values: np.ndarray, slopes: np.ndarray) -> None:
    """Apply an activation to flat ``values`` in place, and write its slopes."""
    if activation == at.TANH:
        for i in range(len(values)):
            y = fn.tanh(values[i])
            values[i], slopes[i] = y, ONE - y * y
    elif activation == at.LEAKY_RELU:
        for i in range(len(values)):
            slope = ONE if values[i] > ZERO else parameter
            values[i], slopes[i] = slope * values[i], slope
    elif activation == at.ELU:
        for i in range(len(values)):
            x = values[i]
            y = parameter * fn.expm1_negative(-abs(x))
            values[i], slopes[i] = (x if x > ZERO else y), (ONE if x > ZERO else y + parameter)
    elif activation == at.GELU:
        for i in range(len(values)):
            x = values[i]
            cdf, pdf = fn.normal_cdf_and_pdf(x)
            values[i], slopes[i] = x * cdf, cdf + x * pdf
    elif activation == at.SILU:
        for i in range(len(values)):
            x = values[i]
            gate = fn.sigmoid(x)
            values[i], slopes[i] = x * gate, gate * (ONE + x * (ONE - gate))


@helper
def forward(layers: np.ndarray, weights: np.ndarray, features: np.ndarray, work: np.ndarray) -> np.ndarray:
    """The last layer's outputs, which stay in ``work``."""
    rows = len(features)
    inputs = features
    for index in range(len(layers)):
        layer = layers[index]
        outputs = outputs_of(work, layer, rows)
        weight = _weight(weights, layer)
        # Small products are much slower with a transposed right side.
        piece = _small_piece(layer, weight)
        if piece and rows >= _TILE and len(weight) >= _TILE:
            _multiply(inputs, _transposed(weight, work), outputs, piece)
        else:
            np.dot(inputs, weight.T, outputs)
        bias = _bias(weights, layer)
        for row in range(rows):
            for column in range(outputs.shape[1]):
                outputs[row, column] += bias[column]
        slopes = slopes_of(work, layer, rows)
        activation, parameter = int(layer[at.ACTIVATION]), np.float32(layer[at.ACTIVATION_PARAMETER])
        activate(activation, parameter, _flat(outputs), _flat(slopes))
        inputs = outputs
    return inputs


@helper
def backward(
    layers: np.ndarray, weights: np.ndarray, features: np.ndarray, work: np.ndarray, gradients: np.ndarray, adding: bool
) -> None:
    """Follow a ``forward`` whose last layer's slopes now hold the gradient there. Set ``gradients``, or add to them."""
    rows = len(features)
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        delta = slopes_of(work, layer, rows)
        inputs = outputs_of(work, layers[index - 1], rows) if index else features
        gradient, bias_gradient = _weight(gradients, layer), _bias(gradients, layer)
        product = _spare(work, len(gradient), gradient.shape[1]) if adding else gradient
        piece = _small_piece(layer, inputs)
        if 0 < piece < len(product) and rows <= product.shape[1] and not adding:  # the spare block is free, and fits
            _multiply(_transposed(delta, work), inputs, product, piece)
        else:
            np.dot(delta.T, inputs, product)
        if adding:
            total, addend = _flat(gradient), _flat(product)
            for i in range(len(total)):
                total[i] += addend[i]
        else:
            for column in range(delta.shape[1]):
                bias_gradient[column] = ZERO
        for row in range(rows):
            for column in range(delta.shape[1]):
                bias_gradient[column] += delta[row, column]
        if index:
            weight = _weight(weights, layer)
            _multiply(delta, weight, inputs, _small_piece(layer, weight) or rows)
            incoming, slopes = _flat(inputs), _flat(slopes_of(work, layers[index - 1], rows))
            for i in range(len(slopes)):
                slopes[i] *= incoming[i]
