"""The same as `widekernel eval`: python eval.py checkpoint=RUN/checkpoints/best.ckpt [KEY=VALUE ...]"""

import sys

from widekernel.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
