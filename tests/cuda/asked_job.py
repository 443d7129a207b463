"""For each line of input, a step that launches the kernel of that name, and then the kinds that CUPTI has on."""

import ctypes
import sys

import device
import gputrace

STREAM = 5

device.call("cuInit", 0)
for line in sys.stdin:
    if line == "begin capture\n":
        device.call("cuStreamBeginCapture_v2", STREAM, 0)
    elif line == "end capture\n":
        device.call("cuStreamEndCapture", STREAM, ctypes.byref(ctypes.c_uint64()))
    elif line.strip():
        with gputrace.step():
            device.launch(device.function(line.strip()))
    device.cupti.standin_print_kinds()
    print(flush=True)
