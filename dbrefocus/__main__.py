"""The entry point of `python -m dbrefocus`."""

from dbrefocus.cli import main

main()
