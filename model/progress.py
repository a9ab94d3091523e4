"""How slow work on a model reports to its caller."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # task, bytes done, bytes in all
