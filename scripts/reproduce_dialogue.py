#!/usr/bin/env python3
"""The same as `vqcore reproduce dialogue`."""

import sys

from vqcore.cli import main

if __name__ == "__main__":
    sys.exit(main(["reproduce", "dialogue", *sys.argv[1:]]))
