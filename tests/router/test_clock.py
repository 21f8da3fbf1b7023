import asyncio

import uvloop

from router.clock import LiveClock


def test_a_timer_that_is_set_again_until_it_is_due_does_not_spin():
    async def count_calls():
        clock, calls, done = LiveClock(), [], asyncio.Event()
        due = clock.now + 0.0004  # which uvloop would round to no wait at all

        def check():
            calls.append(clock.now)
            if clock.now < due:
                clock.call_at(due, check)
            else:
                done.set()

        check()
        await done.wait()
        return len(calls)

    assert uvloop.run(count_calls()) <= 4
