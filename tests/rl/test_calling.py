"""Slow rewards: side by side, and within a time limit."""

import asyncio
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from areno.errors import InputError
from tests.rl.episodes import episode, rewards_of


def totals(rewards, texts):
    return [earned.total for earned in rewards([episode(text) for text in texts])]


@pytest.mark.parametrize(("workers", "alone"), [("auto", 2), (6, 0)])
def test_calls_that_wait_run_side_by_side(workers, alone):
    all_six, numbers = threading.Barrier(6, timeout=20), itertools.count()

    def judge(completion, row):
        time.sleep(0.03) if next(numbers) < alone else all_six.wait()
        return int(completion)

    assert totals(rewards_of(judge, workers=workers), map(str, range(alone + 6))) == list(range(alone + 6))


def test_async_functions_run_side_by_side_and_always_on_one_loop():
    waiting, loops = [], set()

    async def meet():
        loops.add(asyncio.get_running_loop())
        waiting.append(1)
        while len(waiting) < 4:
            await asyncio.sleep(0.001)

    async def each(completion, row):
        await meet()
        return int(completion)

    async def together(completions, **columns):
        await meet()
        return [10] * len(completions)

    rewards = rewards_of(each, together, timeout=20)
    assert totals(rewards, "123") == totals(rewards, "123") == [11, 12, 13]
    assert len(loops) == 1


@pytest.mark.parametrize(("pause", "workers"), [(0, "auto"), (0.03, 1)])
def test_a_function_that_computes_or_has_one_worker_keeps_the_main_thread_and_its_alarm(pause, workers):
    class Late(Exception):
        pass

    def late(*arguments):
        raise Late

    def with_own_limit(completion, row):
        time.sleep(pause)
        assert threading.current_thread() is threading.main_thread()
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            while True:
                pass
        except Late:
            return 1

    earlier = signal.signal(signal.SIGALRM, late)
    try:
        assert totals(rewards_of(with_own_limit, workers=workers), "abcd") == [1] * 4
        assert signal.getsignal(signal.SIGALRM) is late
    finally:
        signal.signal(signal.SIGALRM, earlier)


def sleeps(completion, row):
    try:
        time.sleep(30 * (completion == "slow"))
    except Exception:
        return -1
    return 1


async def sleeps_async(completion, row):
    await asyncio.sleep(30 * (completion == "slow"))
    return 1


@pytest.mark.parametrize(("function", "workers"), [(sleeps, 1), (sleeps, 4), (sleeps_async, 1), (sleeps_async, 4)])
def test_a_late_completion_is_left_out(caplog, function, workers):
    rewards = rewards_of(function, "valid_json", timeout=0.5, workers=workers)
    assert totals(rewards, ["a", "slow", "b"]) == [1, None, 1]
    assert "for 1 completion(s), which are left out. One was 'slow'" in caplog.text


def test_a_reward_that_is_always_late_stops_the_run_on_any_thread():
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match=r"sleeps gave no result within .* 0\.05 s"):
        pool.submit(totals, rewards_of(sleeps, timeout=0.05), ["slow"]).result()
