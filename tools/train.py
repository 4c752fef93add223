"""mmseg's own train script, with the plugin loaded. The same as `mmseg-vbll train`."""

import sys

from mmseg_vbll.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
