"""Carries a run out: programs, blocks of rounds, checkpoints, signals and devices."""
