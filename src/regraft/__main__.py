"""`python -m regraft`."""

from regraft.cli.commands import main

if __name__ == "__main__":
    raise SystemExit(main())
