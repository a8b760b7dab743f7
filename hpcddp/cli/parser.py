"""An argument parser whose mistakes are `UsageError`s, so that a job prints them once."""

import argparse
from typing import Any, NoReturn

from hpcddp.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(
            prog=f"hpcddp {command}",
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **settings,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")
