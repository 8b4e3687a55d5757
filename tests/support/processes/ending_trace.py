"""Python ends while a trace's thread still tells of its end, as when that has the page's pictures drawn."""

import time

import internals

internals.wait_for_a_trace_but_not_for(lambda: (time.sleep(3), print("told", flush=True)))
