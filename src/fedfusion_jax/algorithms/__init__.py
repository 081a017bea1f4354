"""Named algorithms, each a short composition of the public parts."""
