from quantlinear.cli import main

raise SystemExit(main())
