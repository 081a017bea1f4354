"""`python -m fedfusion_jax` is the `fedfusion` command."""

import sys

from fedfusion_jax.cli import main

sys.exit(main())
