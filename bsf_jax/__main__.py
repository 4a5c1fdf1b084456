"""`python -m bsf_jax`, by which launchers start `bsf` under the same interpreter."""

import sys

from bsf_jax.cli.main import main

sys.exit(main())
