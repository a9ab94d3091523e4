"""What drafts cost, from the measured times of decode steps and of the MTP layer's passes.

A row's cost is not constant: graphs are recorded for 2, 4, 8, ... rows, and kernels change with the size. So
each number of drafts has a time of its own, which starts on a line through the times of all.
"""

_PRIOR_COST = 0.35  # of a draft, as a share of one request's step
_PRIOR_PASS_TIME, _PASS_RATE = 0.1, 1 / 8
_PRIOR_GAIN, _GAIN_RATE = 0.1, 1 / 32
_PRIOR_WEIGHT = 2  # in steps, against the measured slope
_LINE_WEIGHT = 2  # in steps, against the times of one number of drafts
_MEMORY = 1 - 1 / 256  # from one step to the next; a time that once measured high is thus tried again
_SPEED_MEMORY = 1 - 1 / 64
_UNIT_RATE = 1 / 8
_STALL = 2.0  # a step counts as at most so many times what was expected
_PLAIN_STEPS, _PLAIN_SHARE = 4, 1 / 4  # steps without drafts to have in memory; their share at the start
_FORGOTTEN = 0.01


class StepCosts:
    """For steps of one number of requests. Times count in a unit that is about a step without drafts."""

    def __init__(self, requests: int) -> None:
        # It follows what slows every step alike, such as a longer context or a change of subject.
        self._unit_seconds = 0.0
        self.speed = float(requests)  # tokens in a unit of time, lately; at least those without drafts
        self.pass_time = _PRIOR_PASS_TIME
        self._passes = 0  # since the last step
        self._gain = _PRIOR_GAIN  # tokens for each request over plain decoding, in a step after a pass
        self._requests = requests
        self._intercept, self._slope = 1.0, _PRIOR_COST / requests
        self._steps = 0
        # Decaying sums.
        self._measured: dict[int, tuple[float, float]] = {}  # steps and their time, by drafts
        self._tokens, self._time = float(requests), 1.0

    @property
    def passes_pay(self) -> bool:
        return self._gain > 0

    @property
    def lacks_plain_steps(self) -> bool:
        return self._measured.get(0, (0.0, 0.0))[0] + 0.5 < min(_PLAIN_STEPS, _PLAIN_SHARE * self._steps)

    def time(self, drafts: int) -> float:
        steps, time = self._measured.get(drafts, (0.0, 0.0))
        return (time + _LINE_WEIGHT * (self._intercept + self._slope * drafts)) / (steps + _LINE_WEIGHT)

    def learn_pass(self, seconds: float) -> None:
        if self._unit_seconds:
            self._passes += 1
            time = min(seconds / self._unit_seconds, _STALL * self.pass_time)
            self.pass_time += (time - self.pass_time) * _PASS_RATE

    def learn_gain(self, drafts: int, tokens: float) -> None:
        """Takes the drafts that the next step has after its passes, and the tokens expected of them."""
        if self._passes:
            time = self.time(drafts) + self._passes * self.pass_time
            gain = 1 + tokens / self._requests - time / self.time(0)
            self._gain += (gain - self._gain) * _GAIN_RATE

    def learn_step(self, drafts: int, seconds: float, tokens: int) -> None:
        plain = self.time(0)  # all times are divided by it, or they and the unit would drift apart
        self._unit_seconds *= plain
        self.pass_time /= plain
        expected = self.time(drafts) / plain
        unit = seconds / expected
        if not self._unit_seconds or self._unit_seconds > _STALL * unit:  # the first step may have stalled
            self._unit_seconds = unit
        unit = min(unit, _STALL * self._unit_seconds)
        time = expected * unit / self._unit_seconds
        self._steps += 1
        self._unit_seconds += (unit - self._unit_seconds) * max(_UNIT_RATE, 1 / self._steps)

        self._measured = {
            count: (steps * _MEMORY, total * _MEMORY / plain)
            for count, (steps, total) in self._measured.items()
            if steps > _FORGOTTEN
        }
        steps, total = self._measured.get(drafts, (0.0, 0.0))
        self._measured[drafts] = steps + 1, total + time
        self._fit_line()
        self._tokens = self._tokens * _SPEED_MEMORY + tokens
        self._time = self._time * _SPEED_MEMORY / plain + time + self._passes * self.pass_time
        self.speed, self._passes = max(self._tokens / self._time, self._requests / self.time(0)), 0

    def _fit_line(self) -> None:
        """By least squares, with the slope drawn towards the prior."""
        steps = drafts = time = squares = products = 0.0
        for count, (weight, total) in self._measured.items():
            steps, drafts, time = steps + weight, drafts + weight * count, time + total
            squares, products = squares + weight * count * count, products + total * count
        mean_drafts, mean_time = drafts / steps, time / steps

        def slope_at(cost: float) -> float:
            return mean_time * cost / (self._requests + cost * mean_drafts)

        prior_weight = _PRIOR_WEIGHT * self._requests
        covariance = products - drafts * mean_time + prior_weight * slope_at(_PRIOR_COST)
        slope = covariance / (squares - drafts * mean_drafts + prior_weight)
        self._slope = min(max(slope, 0.0), slope_at(1))  # a draft costs no more than a request
        self._intercept = mean_time - self._slope * mean_drafts
