"""The project's study: files for `fedfusion tune` and `run`, and the manual's tables from them."""
