"""The flow core decides which request goes next, when, and to which replica.

It does no I/O and reads no clock. Code outside this package sends it `events` through
`core.FlowCore.handle`, obeys the commands that come back, and reads `snapshots`. To learn how it
works, start with `state_machine`.
"""
