"""Tune every algorithm alike on held-out training data, and then test the winners once."""
