"""`python -m tfa_ppo` is the `tfa-ppo` command."""

import sys

from tfa_ppo.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
