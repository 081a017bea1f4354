"""Hides TensorFlow from Flower and FedJAX, which load it whenever it is installed.

Neither uses it here, and it would be counted in their start-up time and memory.
"""

raise ModuleNotFoundError("TensorFlow is hidden from this contender.", name="tensorflow")
