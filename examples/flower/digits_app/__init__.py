"""A Flower app whose clients train a small PyTorch network on handwritten digits."""
