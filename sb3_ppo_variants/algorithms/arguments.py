"""Old names, until config/ reads ``training.settings`` itself."""

from typing import Any

from sb3_ppo_variants.training.settings import RULES
from sb3_ppo_variants.training.settings import check_batch_sizes as check_batch_sizes

CHECKED = list(RULES)
SCHEDULED = [name for name, rule in RULES.items() if rule.scheduled]
INTEGERS = [name for name, rule in RULES.items() if rule.integer]


def check_argument(name: str, value: Any) -> Any:
    return RULES[name].check(name, value)
