import asyncio
from contextlib import suppress

from grail.runtime.loop import cancel, run


def test_a_task_is_cancelled_even_as_its_own_timeout_fires():
    async def outlive_timeout(timeouts):
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                timeouts.append(timeout)
                await asyncio.sleep(30)

    async def race():
        timeouts = []
        task = asyncio.create_task(outlive_timeout(timeouts))
        await asyncio.sleep(0)
        timeouts[0].reschedule(0)
        await asyncio.sleep(0)
        assert task.cancelling()
        cancel([task])
        await asyncio.wait([task])
        return task.cancelled()

    assert run(race())


def test_a_second_cancel_does_not_cut_a_clean_up_short():
    steps = []

    async def work():
        try:
            await asyncio.sleep(30)
        finally:
            await asyncio.sleep(0.01)
            steps.append("cleaned")

    async def twice():
        task = asyncio.create_task(work())
        for _ in range(2):
            await asyncio.sleep(0)
            cancel([task])
        await asyncio.wait([task])

    run(twice())
    assert steps == ["cleaned"]
