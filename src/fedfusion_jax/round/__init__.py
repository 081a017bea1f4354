"""One round: the types of its stages, and the code that runs them."""
