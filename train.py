"""The same as `widekernel train`: python train.py model=replknet [KEY=VALUE ...]"""

import sys

from widekernel.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
