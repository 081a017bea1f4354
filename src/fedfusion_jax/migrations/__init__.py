"""Readers of the run folders that earlier releases wrote."""
