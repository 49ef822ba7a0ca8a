"""A layer that needs the whole batch and has a buffer, as batch normalisation does."""

import numpy as np
from models import chain

import sparkdl_criteria as sdc


class Centre(sdc.Layer):
    """Subtracts the mean of the global batch in training, and its running mean otherwise."""

    def __init__(self, size):
        self.running_mean = sdc.Buffer(np.zeros(size))

    def compute_output(self, x, context):
        if not self.is_training():
            return x - self.running_mean.value, None
        mean = _global_mean(x, context.collective)
        self.running_mean.value += 0.1 * (mean - self.running_mean.value)
        return x - mean, None

    def compute_gradient(self, x, saved, grad_output, context):
        return grad_output - _global_mean(grad_output, context.collective)


def _global_mean(rows, collective):
    collective.all_reduce(sums := np.append(rows.sum(axis=0), len(rows)))
    return sums[:-1] / sums[-1]


def centred_model():
    model = chain(sdc.Linear(2, 3), sdc.Tanh(), Centre(3), sdc.Linear(3, 1)).reset(seed=0)
    model.set_weights([weight.astype(np.float64) for weight in model.get_weights()])
    return model


def state_of(model):
    """The weights of a `centred_model`, then its running mean."""
    return [*model.get_weights(), model.layers[2].running_mean.value]


def pytorch_state(batches, learning_rate):
    """The `state_of` a `centred_model` after a step of SGD on the mean squared error of each (input, target)."""
    import torch  # Not at the top, since the workers import this module.

    w1, b1, w2, b2 = weights = [torch.tensor(weight, requires_grad=True) for weight in centred_model().get_weights()]
    optimizer, running_mean = torch.optim.SGD(weights, learning_rate), np.zeros(3)
    for x, y in batches:
        hidden = (torch.tensor(x) @ w1.T + b1).tanh()
        running_mean = 0.9 * running_mean + 0.1 * hidden.mean(0).detach().numpy()
        optimizer.zero_grad()
        ((hidden - hidden.mean(0)) @ w2.T + b2 - torch.tensor(y)).square().mean().backward()
        optimizer.step()
    return [*(weight.detach().numpy() for weight in weights), running_mean]
