"""A mixture of experts: each row passes through the few MLPs that a router selects for it."""

from dataclasses import dataclass

from forerun.backends.base import Linear, Norm, Ops, Rows, Weight
from forerun.backends.experts import ClampedSwiglu, Experts, Routing
from forerun.errors import ModelError
from forerun.layers.expert_reader import ExpertReader, FusedLayout
from forerun.layers.loader import WeightLoader
from forerun.layers.validation import check_positive_sizes

# The modules of each role in most of transformers' models.
MODULE_NAMES = {"router": "layers.{}.mlp.gate", "experts": "layers.{}.mlp.experts"}
SHARED_EXPERT_MODULE_NAMES: dict[str, str | tuple[str, ...]] = {
    "shared_expert_up": (
        "layers.{}.mlp.shared_expert.gate_proj",
        "layers.{}.mlp.shared_expert.up_proj",
    ),
    "shared_expert_down": "layers.{}.mlp.shared_expert.down_proj",
    "shared_expert_gate": "layers.{}.mlp.shared_expert_gate",
}


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    hidden_size: int
    intermediate_size: int  # Of one routed expert.
    expert_count: int
    active_expert_count: int
    activation: str | ClampedSwiglu
    renormalizes: bool = True  # See `Routing`.
    has_bias: bool = False  # In the router and the routed experts.
    has_expert_scales: bool = False  # See `Experts.scales`.
    # If set, the router reads rms_norm(x) * scale / sqrt(hidden_size), rather than input_norm(x).
    router_norm_epsilon: float | None = None
    # If set, every row also passes through a shared expert, weighted by a sigmoid gate.
    shared_intermediate_size: int | None = None
    output_scale: float = 1.0  # Applied before the residual is added.
    fused_layout: FusedLayout = "standard"

    def __post_init__(self) -> None:
        check_positive_sizes(self.intermediate_size, self.shared_intermediate_size)
        if not 1 <= self.active_expert_count <= self.expert_count:
            raise ModelError(
                f"a token must select from 1 to all of the {self.expert_count} experts, "
                f"not {self.active_expert_count}"
            )

    def count_matrix_weights(self) -> int:
        """Of all experts, whether or not a row selects them."""
        row_count = self.expert_count * (3 * self.intermediate_size + 1)
        if self.shared_intermediate_size:
            row_count += 3 * self.shared_intermediate_size + 1
        return row_count * self.hidden_size

    def load(self, loader: WeightLoader) -> "MoE":
        return MoE(loader, self)


class MoE:
    """Loads the roles `router` and `experts`, and as the config requires `router_scales` and those
    of `SharedExpert`.

    A family whose published checkpoints have other names than transformers' modules also defines
    `original_router` and `original_experts`; see `ExpertReader`.
    """

    def __init__(self, loader: WeightLoader, config: MoEConfig) -> None:
        self._config = config
        self._router_norm = _load_router_norm(loader, config)
        self._router = _load_gate(
            loader, _find_router_role(loader), config.expert_count, config, config.has_bias
        )
        self._experts = loader.backend.load_experts(_read_experts(loader, config))
        self._shared_expert = None
        if config.shared_intermediate_size:
            self._shared_expert = SharedExpert(loader, config, config.shared_intermediate_size)

    def forward(
        self, ops: Ops, x: Rows, *, input_norm: Weight | None, residual: Rows | None
    ) -> Rows:
        scale = self._config.output_scale
        if self._shared_expert:
            y = self._shared_expert.forward(ops, x, input_norm=input_norm, scale=scale)
            residual = y if residual is None else ops.add(residual, y)
        router_logits = ops.linear(
            x,
            self._router,
            input_norm=self._router_norm or input_norm,
            output_count=self._config.expert_count,
        )
        return ops.experts(
            x, router_logits, self._experts, input_norm=input_norm, scale=scale, residual=residual
        )


class SharedExpert:
    """sigmoid(gate(x)) * mlp(x), from the roles in SHARED_EXPERT_MODULE_NAMES."""

    def __init__(self, loader: WeightLoader, config: MoEConfig, intermediate_size: int) -> None:
        assert isinstance(config.activation, str)
        self._up = loader.load_linear(
            "shared_expert_up",
            [intermediate_size] * 2,
            config.hidden_size,
            has_bias=False,
            activation=config.activation,
            gated=True,
        )
        self._down = loader.load_linear(
            "shared_expert_down", [config.hidden_size], intermediate_size, has_bias=False
        )
        self._gate = _load_gate(loader, "shared_expert_gate", 1, config, has_bias=False)

    def forward(self, ops: Ops, x: Rows, *, input_norm: Weight | None, scale: float) -> Rows:
        gate = ops.linear(x, self._gate, input_norm=input_norm, output_count=1)
        y = ops.linear(ops.linear(x, self._up, input_norm=input_norm), self._down, scale=scale)
        return ops.multiply(gate, y, activation="sigmoid")


def _find_router_role(loader: WeightLoader) -> str:
    if "original_router" in loader.names.modules:
        [module_name] = loader.names.get_module_names("original_router", loader.layer_index)
        if f"{module_name}.weight" in loader.tensors:
            return "original_router"
    return "router"


def _load_gate(
    loader: WeightLoader, role: str, output_size: int, config: MoEConfig, has_bias: bool
) -> Weight:
    """A gate is never quantized, since selecting another expert is a large error."""
    weight = loader.read_parameter(role, "weight", output_size, config.hidden_size)
    biases = [loader.read_parameter(role, "bias", output_size)] if has_bias else None
    return loader.backend.load_linear(Linear([weight], biases, exact=True))


def _load_router_norm(loader: WeightLoader, config: MoEConfig) -> Weight | None:
    if config.router_norm_epsilon is None:
        return None
    scale = loader.read_parameter("router_scales", "scale", config.hidden_size)
    gain = scale.float() * config.hidden_size**-0.5
    return loader.backend.load_norm(Norm(gain, config.router_norm_epsilon))


def _read_experts(loader: WeightLoader, config: MoEConfig) -> Experts:
    reader = ExpertReader(
        loader=loader,
        expert_count=config.expert_count,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        activation=config.activation if isinstance(config.activation, str) else None,
        has_bias=config.has_bias,
        fused_layout=config.fused_layout,
    )
    scales = None
    if config.has_expert_scales:
        scales = loader.read_parameter("router_scales", "per_expert_scale", config.expert_count)
    return Experts(
        routing=Routing(config.expert_count, config.active_expert_count, config.renormalizes),
        matrices=map(reader.read_expert, range(config.expert_count)),
        scales=scales,
        swiglu=None if isinstance(config.activation, str) else config.activation,
    )
