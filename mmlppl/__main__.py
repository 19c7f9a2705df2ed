from mmlppl.presentation.cli import main

raise SystemExit(main())
