"""An environment with one tool. `reset` draws the price at random, so the model can only look them up."""

import random
import re


class Shop:
    def reset(self, item: str, **row: object) -> None:
        self._item, self._price, self._looked_up = item, random.randint(11, 99), False

    def price(self, item: str) -> int:
        """Gives a price.

        Args:
            item: The item.
        """
        if item != self._item:
            raise LookupError(f"no {item} here")
        self._looked_up = True
        return self._price

    def get_reward(self) -> float:
        return float(self._looked_up)


def tells_the_price(completions: list[list[dict]], **columns: object) -> list[float]:
    """1 if the last turn follows a price from the tool, and has that number and no other."""
    rewards = []
    for turns in completions:
        *_, result, answer = [{"role": "user"}, *turns]
        told = result["role"] == "tool" and re.findall(r"\d+", answer["content"]) == [result["content"]]
        rewards.append(float(told and "tool_calls" not in answer))
    return rewards
