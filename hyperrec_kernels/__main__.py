"""`python -m hyperrec_kernels` is the `hyperrec` command."""

from hyperrec_kernels.cli import main

raise SystemExit(main())
