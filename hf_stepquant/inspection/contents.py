"""Where a plan's bytes go."""

from collections import Counter
from typing import Any

from hf_stepquant_kernels import STORED_WIDTHS

from ..calibration.synthetic import synthetic_statistics
from ..model.families import state_shape
from ..plan import QuantPlan


def describe_plan(plan: QuantPlan) -> dict[str, Any]:
    """One request's bytes by part, and the rows of each width by layer."""
    parts: Counter[str] = Counter()
    layers = []
    for index in plan.shape.layers:
        layout = plan.layout(index)
        parts.update(layout.nbytes_by_part())
        rows = {str(width): int((layout.bits == width).sum()) for width in sorted(STORED_WIDTHS)}
        mean_width = float(layout.bits.float().mean())
        layers.append({"layer": index, "rows": rows, "mean_width": mean_width, "nbytes": layout.spec.page_nbytes})
    return {
        "model_type": plan.shape.model_type,
        "geometry": f"{len(layers)} layers of {plan.shape.geometry}",
        "method": plan.method,
        "window": plan.window,
        "update_bits": plan.options["update_bits"],
        "bits_per_value": plan.bits_per_value,
        "nbytes": plan.nbytes_per_request,
        "shared_nbytes": plan.shared_nbytes,
        "fp32_nbytes": 4 * plan.shape.values,
        "times_smaller": 32 / plan.bits_per_value,
        "parts": dict(parts),
        "layers": layers,
        "calibration": plan.calibration,
        "check": plan.check,
        "evaluation": plan.evaluation,
    }


def estimate_plan(config: Any, bits: float = 6, method: str = "readout") -> QuantPlan:
    """A plan of about the size that calibration would give. Its widths are random, so use it only for sizes."""
    return synthetic_statistics(state_shape(config), method, basis=True).plan(bits)
