"""`python -m bregmi`."""

from bregmi.cli import main

raise SystemExit(main())
