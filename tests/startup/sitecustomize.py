"""For every interpreter that the tests start. Collecting among torch's objects would cost each more than a second."""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)
