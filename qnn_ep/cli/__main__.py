import sys

from qnn_ep.cli import main

if __name__ == "__main__":
    sys.exit(main())
