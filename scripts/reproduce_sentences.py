#!/usr/bin/env python3
"""The same as `vqcore reproduce sentences`."""

import sys

from vqcore.cli import main

if __name__ == "__main__":
    sys.exit(main(["reproduce", "sentences", *sys.argv[1:]]))
