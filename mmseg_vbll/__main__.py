from mmseg_vbll.cli import main

raise SystemExit(main())
