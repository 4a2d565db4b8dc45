"""`python -m diagnostics` is the `diagnostics` command."""

import sys

from diagnostics.cli.main import run_process

if __name__ == "__main__":
    sys.exit(run_process())
