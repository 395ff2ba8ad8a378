from lightyear_jax.cli import main

raise SystemExit(main())
