"""`python -m tinycore` is the `tinycore` command."""

import sys

from tinycore.cli import main

if __name__ == "__main__":
    sys.exit(main())
