import sys

from .cli import entry as main

sys.exit(main())
