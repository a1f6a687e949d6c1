"""How many steps a run takes, and which of them it keeps."""

from typing import Any, NamedTuple

from jaxsample._core.checks import check_count

MAX_STEPS = 2**30


class Schedule(NamedTuple):
    num_draws: int
    num_chains: int
    num_warmup: int
    thin: int

    @property
    def num_steps(self) -> int:
        return self.num_warmup + self.num_draws * self.thin

    def draws_by(self, step: int) -> int:
        return max(0, step - self.num_warmup) // self.thin


def make_schedule(num_draws: Any, num_chains: Any, num_warmup: Any, thin: Any) -> Schedule:
    return Schedule(
        check_count("num_draws", num_draws),
        check_count("num_chains", num_chains),
        check_count("num_warmup", num_warmup, minimum=0),
        check_count("thin", thin),
    )


def check_length(schedule: Schedule) -> None:
    if schedule.num_steps > MAX_STEPS:
        raise ValueError(
            f"num_warmup + num_draws * thin is {schedule.num_steps:,}, past the limit of "
            f"{MAX_STEPS:,} steps for a chain. Use more chains."
        )
