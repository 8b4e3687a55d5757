"""Stands in for `readers.py`, with cases that its watcher must catch."""

import json
import os
import sys
import time
from pathlib import Path

with Path(sys.argv[1], "log").open("a", encoding="utf-8") as log:
    for case in sys.argv[2:]:
        print(json.dumps(entry := {"case": case, "change": "none"}), file=log, flush=True)
        if case == "swell":
            ballast = b"x" * 2**27
            time.sleep(60)
        while case == "spin":
            pass
        if case == "crash":
            os._exit(3)
        print(json.dumps(entry | {"outcome": "opened"}), file=log, flush=True)
