"""`python -m xbackend`."""

import sys

from xbackend._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
