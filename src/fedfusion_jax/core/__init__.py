"""Models, examples and trees of arrays, as the rest of the package knows them."""
