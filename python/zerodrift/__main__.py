"""`python -m zerodrift`."""

import sys

from zerodrift.cli import main

if __name__ == "__main__":
    sys.exit(main())
