"""Peak resident memory. Run as a program, it prints that of a command, whose own peak would count its parent's."""

import resource
import subprocess
import sys
from pathlib import Path


def peak_bytes():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


if __name__ == "__main__":
    subprocess.run(sys.argv[1:], check=True)
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
