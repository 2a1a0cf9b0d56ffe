"""A target's attributes, as its JSON has them."""

from typing import Any

#: The values are text, numbers, lists and further such tables, as each key has it.
TargetConfig = dict[str, Any]
