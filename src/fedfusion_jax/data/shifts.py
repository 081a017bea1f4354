"""Changes to the features that differ from client to client."""

import numpy as np

from fedfusion_jax.data.checks import check_size


def add_noise(x: np.ndarray, deviation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Float32 features with Gaussian noise of each row's `deviation` (examples,)."""
    check_size("The noisy float32 features", 4 * x.size)
    noisy = x.astype(np.float32)
    if x.dtype == np.uint8:
        noisy /= 255
    rows = np.flatnonzero(deviation)
    for part in np.array_split(rows, 1 + x.size // 2**22):  # a few megabytes at a time
        scale = deviation[part].astype(np.float32).reshape(-1, *[1] * (x.ndim - 1))
        noisy[part] += scale * rng.standard_normal((len(part), *x.shape[1:]), np.float32)
    return noisy


def turn(x: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Images turned anticlockwise by each row's `degrees`, in the same frame and dtype."""
    turned = x.copy()
    for angle in np.unique(degrees[degrees != 0]):
        rows = degrees == angle
        if angle == 180 or (angle % 90 == 0 and x.shape[1] == x.shape[2]):
            turned[rows] = np.rot90(x[rows], int(angle // 90), axes=(1, 2))
        else:
            from scipy import ndimage

            turned[rows] = ndimage.rotate(x[rows], angle, axes=(1, 2), reshape=False, order=1)
    return turned
