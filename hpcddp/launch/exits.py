import sys
from hpcddp.errors import HpcddpError


def report_exit(error: HpcddpError) -> int:
    print(f"hpcddp: error: {error}", file=sys.stderr)
    return error.exit_status
