"""Starts the fetcher."""

import json
import sys

from expertd.engine.system.startup import importing

with importing():
    from expertd.engine.models.download.fetcher import main

main(**json.loads(sys.argv[1]))
