"""A stream in place of the data set. The data ranks' streams differ in length, and a pass may end within the run."""

import numpy as np

from tests.differential.traits.registry import trait


def numbers(index, count, size):
    """Each data rank's samples, by their place in the data set."""
    return [(index + place * count) % size for place in range(26 // count + 1 + index)]


def use_stream(workload, make):
    def stream(index, count):
        samples = workload.training_samples()
        return make([samples[number] for number in numbers(index, count, len(samples))])

    def order(step, batch, seed, data_ranks):
        size, shares = len(workload.training_samples()), [len(own) for own in np.array_split(range(batch), data_ranks)]
        streams = [numbers(index, data_ranks, size) for index in range(data_ranks)]
        taken = (step - 1) % min(len(own) // rows for own, rows in zip(streams, shares))
        return np.concatenate([own[taken * rows : (taken + 1) * rows] for own, rows in zip(streams, shares)])

    workload.dataset, workload.stream, workload.order = lambda: None, stream, order


class Positioned:
    def __init__(self, samples):
        self.samples, self.place = samples, 0

    def __iter__(self):
        for sample in self.samples[self.place :]:
            self.place += 1
            yield sample

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Forgetful(Positioned):
    def state_dict(self):
        return {"place": self.place - 1}


STREAM = {"refusal": "steps of a stream", "tags": "stream same_data_ranks", "clashes": "stream"}


@trait("workload", **STREAM)
def stream_without_state(workload):
    use_stream(workload, iter)


@trait("workload", **STREAM)
def stream_with_state(workload):
    use_stream(workload, Positioned)


@trait("workload", **STREAM)
def stream_with_wrong_state(workload):
    use_stream(workload, Forgetful)
