"""The plain codes and tables through which the kernels see a policy."""

import numpy as np

# Activations.
IDENTITY, TANH, LEAKY_RELU, ELU, GELU, SILU = range(6)

# Action distributions. Discrete is categorical with one group.
CATEGORICAL, BERNOULLI, GAUSSIAN = range(3)

# A network is a table with a row for each linear layer. Offsets are into the flat arrays of weights and gradients.
N_INPUTS, N_OUTPUTS, WEIGHT_OFFSET, BIAS_OFFSET, ACTIVATION, ACTIVATION_PARAMETER, WORK_OFFSET = range(7)
SMALL_PRODUCT = 7  # the same in each row: see blas.small_product

# An action head is a vector: its distribution, the offset of log_std, the columns of gSDE's log_std (0 without gSDE),
# whether gSDE uses expln, and then the sizes of its categorical groups.
DISTRIBUTION, LOG_STD_OFFSET, SDE_COLUMNS, SDE_EXPLN, GROUP_SIZES = range(5)

# Rows of the table of per-sample numbers.
OLD_VALUE, OLD_LOG_PROB, ADVANTAGE, RETURN, REFERENCE_LOG_PROB = range(5)

# The loss is a vector. A formula is named by its position in its tuple, and the policy's coefficients come last.
POLICY_FORMULA, VALUE_FORMULA, CLIP_RANGE, CLIP_RANGE_VF, ENT_COEF, VF_COEF = range(6)
NORMALIZE, REVERSE_KL, MOVED_REFERENCE, COEFFICIENTS = range(6, 10)

# Adam has a table with a row for each part: its span of the flat arrays, and its span of the step counts.
START, STOP, FIRST_COUNT, LAST_COUNT = range(4)

#: Below this many rows, cutting a product into small ones does not pay.
FEWEST_ROWS = 8

#: What SB3's gSDE adds to a variance, and inside expln.
SDE_EPSILON = 1e-6

#: Floats in a cache line. BLAS and vector loops are fastest on arrays that start on one.
ALIGNMENT = 16

#: In place of a table that a model does not have, such as that of action masks, whose entries are otherwise 0 or 1.
NO_ROWS = np.empty((0, 0), np.float32)


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_zeros(size: int) -> np.ndarray:
    block = np.zeros(size + ALIGNMENT, np.float32)
    skip = -(block.ctypes.data // block.itemsize) % ALIGNMENT
    return block[skip : skip + size]
