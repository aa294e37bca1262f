"""`python -m specplan`."""

from specplan.cli.app import main

main()
