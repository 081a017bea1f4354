"""What the convolution kernels share about windows and padding."""

from collections.abc import Sequence

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]


def adjoint_padding(window: Sequence[int], padding: Padding) -> Padding:
    """With this, the mirrored kernel takes a cotangent back to the input, at stride 1."""
    (top, bottom), (left, right) = padding
    down, across = window[0] - 1, window[1] - 1
    return (down - top, down - bottom), (across - left, across - right)
