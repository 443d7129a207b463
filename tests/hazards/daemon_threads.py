"""Exits while its daemon threads fight over the GIL: `daemon_threads.py LIBMARK`."""

import ctypes
import sys
import threading
import time


def spin():
    while True:
        pass


ctypes.CDLL(sys.argv[1]).mark(b"started")
for _ in range(3):
    threading.Thread(target=spin, daemon=True).start()
time.sleep(0.02)
