"""The plan: a width and an impact for every key row of a model's state, and a gain for every value column."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from huggingface_hub import CommitInfo
from torch import Tensor

from hf_stepquant_kernels import Layout, PageOptions, build_layout
from hf_stepquant_kernels.layout import check_gains

from .card import update_card
from .check import judged
from .hub import push_plan
from .shape import StateShape
from .tensor_file import TensorFile

PLAN_FILE = TensorFile("plan", version=4, summed_from=2)
_CPU = torch.device("cpu")


class LayerPlan:
    """One layer's `[value heads, key dim]` tables. Each read gives a copy, so the plan cannot be changed."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @property
    def bits(self) -> Tensor:
        """Each key row's width: 0, 2, 4, 6, 8 or 12, or 16 for an FP16 pivot."""
        return self._layout.bits.long()

    @property
    def impact(self) -> Tensor:
        """How much an error in each row matters: the paper's `w`, or the readout method's row weight."""
        return self._layout.impact.clone(memory_format=torch.contiguous_format)


def read_bases(
    get_tensor: Callable[[str], Tensor], metadata: Mapping[str, str], shape: StateShape
) -> dict[int, Tensor]:
    layers = list(json.loads(metadata.get("basis_layers", "[]")))
    if len(set(layers)) < len(layers) or not set(layers) <= set(shape.layers):
        raise ValueError("basis_layers must name recurrent layers, each once")
    bases = {index: get_tensor(f"layers.{index}.basis") for index in layers}
    if any(matrices.dtype != torch.float16 for matrices in bases.values()):
        raise ValueError("a basis must be FP16")
    return bases


def read_gains(get_tensor: Callable[[str], Tensor], metadata: Mapping[str, str], shape: StateShape) -> Tensor | None:
    if "has_gains" not in metadata:
        return None
    if (gains := get_tensor("gains")).dtype != torch.float16:
        raise ValueError("gains must be FP16")
    check_gains(gains, shape.column_shape)
    return gains


@dataclass(frozen=True, eq=False, repr=False)
class QuantPlan:
    """How a model's recurrent state is packed. Immutable. `calibrate` and `from_pretrained` make one.

    `shape`, `options`, `build`, `layout`, `write`, `with_check` and `profile` are for the rest of this project, and may
    change.
    """

    shape: StateShape
    _layouts: dict[int, Layout]
    _calibration: str
    _evaluation: str = "{}"
    _check: str = "null"
    # `[2, layers, value heads, key dim]`: each row's lifetime, and its squared error at 4 bits. Only plots read it.
    profile: Tensor | None = None
    _on_device: dict[tuple[int, torch.device, tuple[int, int]], Layout] = field(default_factory=dict)

    @classmethod
    def build(
        cls,
        shape: StateShape,
        bits: Tensor,
        impact: Tensor | None = None,
        *,
        gains: Tensor | None = None,
        basis: Mapping[int, Tensor] | None = None,
        calibration: Mapping[str, Any] | None = None,
        profile: Tensor | None = None,
        **options: Any,
    ) -> "QuantPlan":
        """A plan from `[recurrent layers, value heads, key dim]` widths and impacts, gains with the value dim in the
        place of the key dim, bases and `PageOptions`."""
        bases = {index: matrices.half() for index, matrices in (basis or {}).items()}  # As a file holds them.
        impacts = [None] * len(bits) if impact is None else impact
        by_layer = zip(shape.layers, bits, impacts, [None] * len(bits) if gains is None else gains.half(), strict=True)
        layouts = {
            index: build_layout(shape.geometry, widths, weights, **options, gains=own, basis=bases.get(index))
            for index, widths, weights, own in by_layer
        }
        if profile is not None and (profile.shape != (2, *shape.row_shape) or not profile.float().isfinite().all()):
            raise ValueError(f"the profile must be finite and of shape {(2, *shape.row_shape)}")
        return cls(shape, layouts, json.dumps(dict(calibration or {})), profile=profile)

    @property
    def layers(self) -> Mapping[int, LayerPlan]:
        """The recurrent layers, by their index in the model."""
        return MappingProxyType({index: LayerPlan(layout) for index, layout in self._layouts.items()})

    @property
    def calibration(self) -> dict[str, Any]:
        """The settings that the plan was calibrated with."""
        return json.loads(self._calibration)

    @property
    def evaluation(self) -> dict[str, Any]:
        """The results recorded with the plan, which its card shows."""
        return json.loads(self._evaluation)

    @property
    def check(self) -> dict[str, Any] | None:
        """The figures and the verdict of calibration's check, or `None` if the plan was never checked."""
        return json.loads(self._check)

    def with_check(self, check: Mapping[str, Any] | None) -> "QuantPlan":
        """The verdict is worked out again from the figures, so that a file cannot claim another."""
        return replace(self, _check=json.dumps(None if check is None else judged(check["texts"], check["max_kl"])))

    def with_evaluation(self, results: Mapping[str, Any]) -> "QuantPlan":
        """The same plan, with `results` added to its record. They must be fit for JSON."""
        return replace(self, _evaluation=json.dumps({**self.evaluation, **results}))

    @property
    def nbytes_per_request(self) -> int:
        """All the bytes that one request holds: codes, pivots, scales and window."""
        return sum(layout.spec.page_nbytes for layout in self._layouts.values())

    @property
    def shared_nbytes(self) -> int:
        """The bytes of the key bases and their inverses, which are held once for all requests."""
        return sum(layout.basis.nbytes for layout in self._layouts.values() if layout.basis is not None)

    @property
    def options(self) -> dict[str, Any]:
        """The `PageOptions` that all layers share."""
        return self._layouts[self.shape.layers[0]].spec.options

    @property
    def method(self) -> str:
        return self.options["method"]

    @property
    def window(self) -> int:
        return self.options["window"]

    @property
    def bits_per_value(self) -> float:
        return 8 * self.nbytes_per_request / self.shape.values

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides how a state is rounded. Saved configs hold it, so it must never change."""
        geometry = self.shape.geometry
        sizes = (geometry.value_heads, geometry.key_heads, geometry.key_dim, geometry.value_dim, *self.shape.layers)
        digest = hashlib.sha256(repr((self.shape.model_type, geometry.rule, self.method, self.window, sizes)).encode())
        if self.options["update_bits"] != 8 or self.shared_nbytes:
            digest.update(repr((self.options["update_bits"], list(self._tensors()))).encode())
        if self.options["keeps_length"]:
            digest.update(b"keeps_length")
        for option in fields(PageOptions)[4:]:  # Later options count only where they are set, so old digests stay.
            if (value := self.options[option.name]) != option.default:
                digest.update(repr((option.name, value)).encode())
        for tensor in self._tensors().values():
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def layout(self, layer_idx: int, device: torch.device = _CPU, share: tuple[int, int] = (0, 1)) -> Layout:
        """A layer's tables on `device`, for every cache that uses this plan. `share` is one of n runs of heads."""
        if (layer_idx, device, share) not in self._on_device:
            layout, (part, parts) = self._layouts[layer_idx], share
            if parts > 1:
                bits, impact, gains = (x.chunk(parts)[part] for x in (layout.bits, layout.impact, layout.gains))
                geometry = self.shape.share(parts).geometry
                first = part * self.shape.geometry.key_heads // parts
                basis = None if layout.basis is None else layout.basis[:, first : first + geometry.key_heads].clone()
                layout = build_layout(geometry, bits, impact, gains=gains, **self.options)._replace(basis=basis)
            self._on_device[layer_idx, device, share] = layout.to(device)
        return self._on_device[layer_idx, device, share]

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for index, layer in self.layers.items():
            tensors[f"layers.{index}.bits"], tensors[f"layers.{index}.impact"] = layer.bits.byte(), layer.impact
            if (basis := self._layouts[index].basis) is not None:
                tensors[f"layers.{index}.basis"] = basis[0].mT.half().contiguous()
        if ((gains := torch.stack([layout.gains for layout in self._layouts.values()])) != 1).any():
            tensors["gains"] = gains.half()
        return tensors

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """The file alone, with no card."""
        tensors = self._tensors()
        settings = {name: x if isinstance(x, str) else json.dumps(x) for name, x in self.options.items()}
        with_basis = [index for index, layout in self._layouts.items() if layout.basis is not None]
        settings |= {"calibration": self._calibration, "check": self._check, "basis_layers": json.dumps(with_basis)}
        if "gains" in tensors:
            settings["has_gains"] = "true"
        if self.profile is not None:
            tensors["profile"], settings["has_profile"] = self.profile.float().contiguous(), "true"
        return PLAN_FILE.write(
            folder, tensors, {**self.shape.to_metadata(), **settings, "evaluation": self._evaluation}
        )

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write `stepquant/plan.safetensors` under `folder`, describe it in the folder's card, and return its path."""
        path = self.write(folder)
        update_card(Path(folder), self, plan_source="path/to/this/folder")
        return path

    def push_to_hub(
        self,
        repo_id: str,
        *,
        base_model: str | None = None,
        private: bool | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        commit_message: str = "Upload STEPQuant plan",
    ) -> CommitInfo:
        """Publish the plan and its card in one commit, without the model.

        `base_model` is the Hub id for the card to name. By default, the model that the plan was calibrated on.
        """
        return push_plan(self, self.write, repo_id, base_model, private, token, revision, create_pr, commit_message)

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **hub_options: Any) -> "QuantPlan":
        """Load a plan from its file, a folder or a Hub repository.

        `hub_options` are transformers' own: `revision`, `subfolder`, `token`, `cache_dir`, `local_files_only`.
        """
        return PLAN_FILE.read(PLAN_FILE.find(source, **hub_options), cls._parse)

    @classmethod
    def _parse(cls, get_tensor: Callable[[str], Tensor], metadata: dict[str, str]) -> "QuantPlan":
        shape = StateShape.from_metadata(metadata)

        def stacked(name: str, dtype: torch.dtype) -> Tensor:
            tensors = [get_tensor(f"layers.{index}.{name}") for index in shape.layers]
            if any(tensor.dtype != dtype or tensor.shape != shape.row_shape[1:] for tensor in tensors):
                raise ValueError(f"each layer's {name} must be {dtype} of shape {shape.row_shape[1:]}")
            return torch.stack(tensors)

        saved = {"window", *(option.name for option in fields(PageOptions) if option.name in metadata)}
        options = {name: json.loads(metadata[name]) for name in saved - {"method"}}
        plan = cls.build(
            shape,
            stacked("bits", torch.uint8),
            stacked("impact", torch.float32),
            gains=read_gains(get_tensor, metadata, shape),
            basis=read_bases(get_tensor, metadata, shape),
            calibration=json.loads(metadata["calibration"]),
            profile=get_tensor("profile") if "has_profile" in metadata else None,
            method=metadata["method"],
            **options,
        )
        plan = plan.with_check(json.loads(metadata.get("check", "null")))
        return plan.with_evaluation(json.loads(metadata.get("evaluation", "{}")))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantPlan) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantPlan":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_on_device": {}}

    def __repr__(self) -> str:
        return f"QuantPlan({self.method}, window {self.window}, {self.bits_per_value:.2f} bits a value, {self.shape})"
