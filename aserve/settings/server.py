"""The settings that the event loop reads, on top of the engine's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from aserve.errors import StartError
from aserve.settings.engine import EngineSettings
from aserve.settings.option import option
from aserve.settings.tracing import check_tracing

SECRETS = ("api_key", "admin_api_key")
_PILLOWS_MAX_PIXELS = 89_478_485  # Beyond these it takes an image for an attack.


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings(EngineSettings):
    served_model_name: str | tuple[str, ...] | None = option("Names of the model in the API; --model by default.", None)
    weight_version: str = option("Label for the weights in /generate's replies.", "default")
    tokenizer_path: str | None = option(
        "Folder or hub name of the tokenizer; the model's by default.", None, aliases=["tokenizer"]
    )
    tokenizer_mode: str = option(
        "All mean the same, since transformers has one tokenizer for each model.",
        "auto",
        choices=["auto", "fast", "slow"],
    )
    skip_tokenizer_init: bool = option("Load no tokenizer: token ids in, token ids out.", False)
    chat_template: str | None = option("Jinja file, Jinja text or chatml, to replace the model's chat template.", None)
    default_chat_template_kwargs: Mapping[str, Any] | None = option(
        "JSON object of variables for the chat template; a request's own override them.", None
    )
    tool_call_parser: str = option("Format of tool calls; auto reads it from the chat template.", "auto")
    reasoning_parser: str = option("Format of reasoning; auto reads it from the chat template.", "auto")
    sampling_defaults: str = option(
        "Whether chats take unset sampling fields from generation_config.json.", "model", choices=["model", "openai"]
    )
    override_generation_config: Mapping[str, Any] | None = option(
        "JSON object of sampling fields, such as temperature, for every request that leaves them unset.",
        None,
        aliases=["preferred_sampling_params"],
    )
    allow_auto_truncate: bool = option("Trim a prompt or max_tokens that exceeds the context, and serve it.", False)
    stream_interval: int = option("Tokens in a streamed event, after the first.", 1, minimum=1)
    incremental_streaming_output: bool = option(
        "Stream deltas from /generate, not all the output so far.", False, aliases=["stream_output"]
    )

    max_images_per_prompt: int = option("Most images in one prompt.", 64, minimum=0)
    max_image_size: int = option("Largest image file, in bytes.", 32 * 2**20, minimum=1)
    max_image_pixels: int = option(
        "Most pixels in an image as it is sent.", 2**26, minimum=1, maximum=_PILLOWS_MAX_PIXELS
    )
    media_url_timeout: float = option("Seconds that fetching an image may take.", 10.0, minimum=0.001)
    allowed_media_domains: tuple[str, ...] = option(
        "The only hosts to fetch images from, public or not; by default any host with a public address.", ()
    )
    allow_private_media_hosts: bool = option("Also fetch images from private and loopback addresses.", False)
    allowed_local_media_path: tuple[str, ...] = option(
        "Folders whose images a request may name by their path.", (), aliases=["allowed_local_media_paths"]
    )

    host: str = option("Address to listen on.", "127.0.0.1")
    port: int = option("Port to listen on; 0 takes a free one.", 30000, minimum=0, maximum=65535)
    api_key: str | tuple[str, ...] | None = option("Keys for every route except health, metrics and the page.", None)
    admin_api_key: str | None = option("Key for the routes that flush, abort, load adapters, pause and update.", None)
    allow_admin_without_key: bool = option(
        "Open the routes that change the server although no admin key is set.", False
    )
    allowed_origins: tuple[str, ...] = option("Origins whose web pages may call the API, or *.", ())
    max_body_size: int = option("Largest request body, in bytes.", 32 * 2**20, minimum=1)
    request_memory_size: int | None = option(
        "Host memory for all requests in progress, in bytes; a quarter of what there is, up to 16 GiB.",
        None,
        minimum=2**20,
    )
    response_store_size: int = option(
        "Memory for stored /v1/responses, in bytes; the least recently used go first.", 256 * 2**20, minimum=0
    )
    max_queued_requests: int = option("Most requests that wait for a place in the batch.", 32768, minimum=0)
    scheduling_policy: str = option(
        "fair lets callers take turns; priority first orders them by priority, lowest first; fcfs does neither.",
        "fair",
        choices=["fair", "priority", "fcfs"],
    )
    enable_priority_scheduling: bool = option("Order all callers' requests by priority, the highest first.", False)
    schedule_low_priority_values_first: bool = option("The lowest priority value goes first.", False)
    default_priority_value: int = option("Priority of a request that states none.", 0)
    abort_on_priority_when_disabled: bool = option("Refuse a priority that would order only one caller's.", False)
    request_timeout: float | None = option(
        "Seconds within which a request without a timeout of its own must finish.", None, minimum=0.001
    )
    shutdown_timeout: float = option("Seconds that live requests get to finish at shutdown.", 30.0, minimum=0.0)
    slow_client_timeout: float = option(
        "Seconds after which a client that has stopped reading or sending is cut.", 60.0, minimum=0.0
    )
    grammar_timeout: float = option("Seconds that a schema or grammar may take to compile.", 30.0, minimum=0.0)

    log_level: str = option("Least level logged.", "info", choices=["debug", "info", "warning", "error", "critical"])
    log_requests: bool = option("Log each request as it starts and ends, or is refused.", False)
    log_requests_level: int = option(
        "What --log-requests shows: 0 counts, 1 also parameters, 2 also shortened text, 3 all text.",
        2,
        minimum=0,
        maximum=3,
    )
    log_requests_format: str = option("Form of the lines of --log-requests.", "text", choices=["text", "json"])
    enable_trace: bool = option("Send OpenTelemetry traces, to where the OTEL_ variables say.", False)
    otlp_traces_endpoint: str | None = option(
        "Send OpenTelemetry traces here: HOST:PORT for gRPC, or a URL that ends in /v1/traces.", None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheduling_policy == "fcfs" and self.enable_priority_scheduling:
            raise StartError("--scheduling-policy fcfs and --enable-priority-scheduling contradict each other.")
        if self.is_tracing:
            check_tracing(self.otlp_traces_endpoint)

    @property
    def is_tracing(self) -> bool:
        return self.enable_trace or self.otlp_traces_endpoint is not None

    @property
    def model_names(self) -> tuple[str, ...]:
        """Metrics use the first."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    def shown(self) -> dict[str, object]:
        """Every value, with the secrets hidden."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {name: "<hidden>" for name in SECRETS if values[name] is not None}

    def __repr__(self) -> str:
        return f"Settings({self.shown()})"
