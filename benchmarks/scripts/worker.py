"""MODULE:CLASS ARGUMENTS: make a driver, then answer one JSON request for each line of stdin."""

import json
import os
import pkgutil
import sys
from functools import partial

from benchmarks.tasks import TASKS


def main(name: str, arguments: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever an engine prints goes to the log
    driver = pkgutil.resolve_name(name)(*json.loads(arguments))
    print(json.dumps(driver.description), file=replies, flush=True)
    for line in sys.stdin:
        task, values = json.loads(line)
        call = partial(TASKS[task], driver) if task in TASKS else getattr(driver, task)
        print(json.dumps(call(*values)), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
