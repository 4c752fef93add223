"""mmseg's own train script, with the plugin loaded. The same as `mmseg-vbll train`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[:1] = ["mmseg-vbll", "train"]
    runpy.run_module("mmseg_vbll")
