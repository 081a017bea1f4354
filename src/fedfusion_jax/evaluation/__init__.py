"""Scoring the global model, the clients' own models, and clients that never trained."""
