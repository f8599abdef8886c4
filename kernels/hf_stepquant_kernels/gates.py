"""From a layer's projections to its decay and β. Engines leave this to the step, which saves them a launch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .calls import Token


class Gates(NamedTuple):
    """The log decay is `−exp(log_rate) · softplus(x + bias)`, or with a floor `floor · σ(exp(log_rate) · (x + bias))`.

    Attributes:
        log_rate: A number for each value head, contiguous.
        bias: As many numbers as one token's decay, contiguous.
        beta_scale: β is this times the sigmoid of its projection.
    """

    log_rate: Tensor
    bias: Tensor
    floor: float | None = None
    beta_scale: float = 1.0

    def applied(self, token: Token) -> Token:
        """`token` has the projections in the places of its log decay and β."""
        projected = token.log_decay.float() + self.bias.view(token.log_decay.shape[1:])
        rate = self.log_rate.float().exp().view(-1, *[1] * (projected.ndim - 2))
        log_decay = -rate * F.softplus(projected) if self.floor is None else self.floor * (rate * projected).sigmoid()
        return token._replace(log_decay=log_decay, beta=self.beta_scale * token.beta.float().sigmoid())
