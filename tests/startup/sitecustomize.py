"""For every interpreter that the tests start. Its last garbage collection would take a second with torch imported."""

import atexit
import gc

atexit.register(gc.freeze)
