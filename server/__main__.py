import sys

from expertd.server.cli import main

sys.exit(main())
