"""An engine with vLLM's API and metrics that needs no GPU and no model: it only keeps time.

`scheduler`, `blocks`, `sequence` and `timing` are the step model, which does no I/O and reads no
clock, so it can also be run in virtual time. `engine` runs it in real time, and `server` puts
HTTP in front.
"""
