"""Many rounds in one `lax.scan`, and the history that they leave."""
