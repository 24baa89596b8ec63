"""COMMAND...: run it with its output on stderr, and print its seconds and peak resident bytes.

Linux charges a process with the peak of the one that started it, so the starter must be small.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
    seconds = time.perf_counter() - start
    print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
    sys.exit(status if status >= 0 else 128 - status)
