"""The run folder: writing it, reading it back, and statistics over seeds."""
