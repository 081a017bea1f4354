"""The figures in docs/privacy.md, docs/compression.md and docs/attacks.md."""
