"""Ways to tell whether a completion gives the expected answer. GRPO's rewards and `areno eval` share them."""

import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import NoReturn

# A minus that follows a word or a bracket is a hyphen or a subtraction: "3-5" ends in 5, not -5.
_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)\]])[-−]\\?[$€£]?)?
    (?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)
    (?:[eE](?P<exponent>[-+]?[0-9]{1,3})(?![0-9])|/(?P<denominator>[1-9][0-9]*))?
    """,
    re.VERBOSE,
)
_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)


def last_number(text: str) -> Fraction | None:
    """The last number in `text`, exactly: "$1,250.00" gives 1250 and "3/4" equals ".75". None if there is none."""
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    last = matches[-1]
    # Decimal, because int() refuses the thousands of digits that a model in a loop can write.
    value = Fraction(Decimal(f"{last['digits'].replace(',', '')}e{last['exponent'] or 0}"))
    value /= Fraction(Decimal(last["denominator"] or 1))
    return -value if last["minus"] else value


def exact_match(completion: str, answer: str) -> bool:
    """Whether the two texts are equal, apart from white space at their ends."""
    return completion.strip() == answer.strip()


def final_number(completion: str, answer: str) -> bool:
    """Whether the last numbers of the two texts are equal, so `answer` may be a worked solution."""
    expected = last_number(answer)
    return expected is not None and last_number(completion) == expected


MATCHERS = {"exact_match": exact_match, "final_number": final_number}


def valid_json(completion: str) -> bool:
    """Whether the completion is one JSON object or array, bare or in a code fence.

    A lone number or string is JSON too, but rewarding it would teach a model to answer "1".
    """
    fenced = _FENCED.fullmatch(completion.strip())
    try:
        value = json.loads(fenced[1] if fenced else completion, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict | list)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
