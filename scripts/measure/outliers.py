"""Twins of a model: they compute the same function, but their states have outlier columns, as full-size models' do."""

import contextlib
import functools
from unittest import mock

import torch

from hf_stepquant.layers.intercept import intercept
from hf_stepquant.model.families import RULES, state_shape
from hf_stepquant.model.rules import modeling


@contextlib.contextmanager
def outlier_columns(model, factor):
    """One in 32 of each head's columns enters the recurrence `factor` times as large, and its output is divided."""
    shape, running = state_shape(model.config), []
    intercept(shape.model_type)  # The package must wrap the functions first, so that it sees the large values.
    module, geometry = modeling(shape.model_type), shape.geometry
    order = torch.rand(shape.column_shape[1:], generator=torch.Generator().manual_seed(0)).argsort(-1)
    gains = torch.where(order < geometry.value_dim / 32, float(factor), 1.0)

    def scaled(stock, place):
        @functools.wraps(stock)
        def call(*arguments, **options):
            if running:  # A function from `kernels` calls a copy of itself.
                return stock(*arguments, **options)
            running.append(each := gains.to(arguments[place]))
            result = stock(*arguments[:place], arguments[place] * each, *arguments[place + 1 :], **options)
            running.clear()
            return (result[0] / each, *result[1:]) if isinstance(result, tuple) else result / each

        return call

    places = (1, 0) if geometry.traits.time_step_gates else (2, 2)  # of the values, for one token and for many
    with contextlib.ExitStack() as stack:
        for name, place in zip(RULES[shape.model_type].functions, places, strict=True):
            is_module = isinstance(function := getattr(module, name), torch.nn.Module)
            owner, name = (type(function), "__call__") if is_module else (module, name)
            stack.enter_context(mock.patch.object(owner, name, scaled(getattr(owner, name), place + is_module)))
        yield
