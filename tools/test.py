"""mmseg's own test script, with the plugin loaded. The same as `mmseg-vbll test`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[:1] = ["mmseg-vbll", "test"]
    runpy.run_module("mmseg_vbll")
