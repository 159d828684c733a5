from tracestore.cli.main import main

raise SystemExit(main())
