"""TensorFlow Datasets.

TFDS is only ever imported in a subprocess (`worker`), which leaves plain arrays in a cache: it may
import TensorFlow at any moment, and TensorFlow crashes a process that imports distrax after it.
"""
