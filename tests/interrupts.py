"""Simulates Ctrl-C at a chosen line."""

import itertools
import sys


def call_with_interrupt(function, line_index, is_traced, is_interruptible=lambda frame: True):
    """Calls `function`, raises `KeyboardInterrupt` inside it, and returns whether it got that far.

    Args:
        function: Takes no arguments.
        line_index: The number of interruptible lines that run before the interrupt.
        is_traced: Takes a code object, and returns whether its lines count.
        is_interruptible: Takes a frame of traced code, and returns whether its current line counts.
    """
    line_counter = itertools.count()

    def trace(frame, event, _):
        if not is_traced(frame.f_code):
            return None
        if event == "line" and is_interruptible(frame) and next(line_counter) == line_index:
            raise KeyboardInterrupt
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous_trace)
    return False
