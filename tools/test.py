"""mmseg's own test script, with the plugin loaded. The same as `mmseg-vbll test`."""

import sys

from mmseg_vbll.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
