"""`python -m export.spark`, the same as `sparkport export`."""

import sys

if __name__ == "__main__":
    from sparkport.__main__ import main

    main(["export", *sys.argv[1:]])
