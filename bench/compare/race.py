"""Runs verbline and its rivals in turn, round after round.

The time between two cores can change threefold within a minute, so only neighbouring runs are
compared: a ratio is the median of the rounds' own ratios."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from machines import Failed
from programs import Entrant, Length, Sample

TRIALS = 2  # rounds in which every setting runs
CLOSE = 0.75  # one that came this near to the best in a trial stays in the race
EXTENSION = 3  # a race that stays open has so many times the rounds


@dataclass
class Runner:
    entrant: Entrant
    samples: list[Sample] = field(default_factory=list)
    first: Sample | None = None  # a very short run, which shows the cost of starting

    @property
    def name(self) -> str:
        setting = self.entrant.setting
        return self.entrant.program + (f" (`{setting}`)" if setting else "")

    @property
    def rate(self) -> float:
        return median(sample.rate for sample in self.samples)

    def speed(self, index: int) -> float:
        return self.samples[index].rate * self.entrant.case.size

    def leads(self, other: "Runner") -> list[float]:
        return [self.speed(i) / other.speed(i) for i in range(len(self.samples))]

    def run(self, seconds: float, percentile: int) -> None:
        if not self.first:
            count = max(4, min(200, (1 << 23) // self.entrant.case.size))
            self.first = self.entrant.run(Length(0.001, count))
        rate = self.samples[-1].rate if self.samples else self.first.rate
        sample = self.entrant.run(Length(seconds, int(rate * seconds) + 4, percentile))
        if not self.samples and sample.rate > 2 * rate:  # too short to count
            sample = self.entrant.run(Length(seconds, int(sample.rate * seconds), percentile))
        self.samples.append(sample)

    def percentile(self, name: str) -> float | None:
        values = [value for sample in self.samples if (value := getattr(sample, name))]
        return float(median(values)) if values else None

    def cpu_us(self) -> float:
        """Of both ends, for each message."""
        assert self.first
        first = self.first
        return median(1e6 * (sample.cpu_seconds - first.cpu_seconds) / (sample.moved - first.moved)
                      for sample in self.samples)


@dataclass
class Result:
    ours: Runner
    rivals: list[Runner]  # the best setting of each program, fastest program first

    @property
    def is_latency(self) -> bool:
        return self.ours.entrant.case.measure == "latency"

    def ratios(self) -> list[float]:
        """To the fastest rival: of times for latency, else of bytes a second."""
        return [1 / lead if self.is_latency else lead for lead in self.ours.leads(self.rivals[0])]

    @property
    def ratio(self) -> float:
        return median(self.ratios())

    def is_clear_of(self, target: float) -> bool:
        """A sign test at two standard deviations, which favours neither side."""
        sides = [1 if ratio > target else -1 for ratio in self.ratios()]
        return sum(sides) ** 2 >= 4 * len(sides)


def drop_slow_settings(rivals: list[Runner]) -> list[Runner]:
    def stays(runner: Runner) -> bool:
        kin = [other for other in rivals if other.entrant.program == runner.entrant.program]
        return any(runner.speed(i) >= CLOSE * max(other.speed(i) for other in kin)
                   for i in range(len(runner.samples)))
    return list(filter(stays, rivals))


def run_round(ours: Runner, rivals: list[Runner], seconds: float) -> None:
    odd = len(ours.samples) % 2
    # From the middle of the field, which runs in the other direction each round.
    order = rivals[:len(rivals) // 2] + [ours] + rivals[len(rivals) // 2:]
    for runner in order[::-1] if odd else order:
        try:
            runner.run(seconds, 99 if odd else 50)
        except Failed as failure:
            # A setting may be one that cannot run here. One that has run must not drop out.
            if runner is ours or runner.samples:
                print(f"once more, {runner.name}: {failure}", file=sys.stderr)
                runner.run(seconds, 99 if odd else 50)
                continue
            print(f"left out {runner.name}: {failure}", file=sys.stderr)
            rivals.remove(runner)
    if not rivals:
        raise Failed(f"nothing ran beside verbline on {ours.entrant.case}")


def standings(ours: Runner, rivals: list[Runner]) -> Result:
    best: dict[str, Runner] = {}
    for runner in sorted(rivals, key=lambda runner: median(ours.leads(runner))):
        best.setdefault(runner.entrant.program, runner)
    return Result(ours, list(best.values()))


def race(entrant: Entrant, others: list[Entrant], rounds: int, seconds: float,
         is_open: Callable[[Result], bool]) -> Result:
    """Runs `rounds`, and then more while the result is open."""
    ours, rivals = Runner(entrant), [Runner(other) for other in others]
    while (len(ours.samples) < rounds or
           (len(ours.samples) < EXTENSION * rounds and is_open(standings(ours, rivals)))):
        run_round(ours, rivals, seconds)
        if len(ours.samples) == TRIALS:
            rivals = drop_slow_settings(rivals)
    return standings(ours, rivals)
