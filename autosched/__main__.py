from autosched.cli import main

raise SystemExit(main())
