"""The registry; flags and TOML files become one resolved, validated description of a run."""
