import numpy as np

import fedfusion_jax as ff
from tests.support import KEY

IMAGES = np.tile(np.arange(1, 13, dtype="f").reshape(1, 3, 4, 1), (200, 1, 1, 1))


def distinct(images):
    return {np.asarray(image).tobytes() for image in images}


def test_each_image_gets_its_own_window_of_the_padded_image():
    padded = np.pad(IMAGES[0], ((1, 1), (1, 1), (0, 0)))
    windows = [padded[i : i + 3, j : j + 4] for i in range(3) for j in range(3)]
    assert distinct(ff.augment.crop(KEY, IMAGES, 1)) == distinct(windows)


def test_about_half_the_images_are_mirrored():
    flipped = ff.augment.flip(KEY, IMAGES)
    assert distinct(flipped) == distinct([IMAGES[0], IMAGES[0, :, ::-1]])
    assert 70 < (flipped[:, 0, 0, 0] == 4).sum() < 130
