"""Teacher-forced decoding through one real cache, to check the evaluation against."""

from transformers import DynamicCache

from hf_stepquant.model.families import state_shape

from .helpers import stepwise_logits


class SimulatedCache(DynamicCache):
    """Passes each recurrent state through `rounding(state)` whenever it is stored."""

    def __init__(self, config, rounding):
        super().__init__(config=config)
        self.rounding, self.rounded_layers = rounding, state_shape(config).layers

    def update_recurrent_state(self, recurrent_states, layer_idx, *args, **kwargs):
        if layer_idx in self.rounded_layers:
            recurrent_states = self.rounding(recurrent_states)
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)


def decode(model, token_ids, cache, prompt_length):
    return stepwise_logits(model, token_ids, cache, prompt_length).float().log_softmax(-1)


def divergence(exact, rounded):
    return (exact.exp() * (exact - rounded)).sum(-1)
