"""Where a request says that its images are, and what the API knows of the model that is to see them."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from aserve.messages import ProcessedImage

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageSource(NamedTuple):
    field: str  # Its place in the request, for errors.
    value: object  # A URL, base64 or a path. From Python also bytes, a `Path` or a Pillow image.


class ImageProcessor(Protocol):
    """See `aserve.models.vision.base.Vision`."""

    image_token_id: int
    max_tokens: int

    @property
    def placeholder_id(self) -> int: ...

    @property
    def template_ids(self) -> list[int]: ...

    def preprocess(self, image: "Image") -> ProcessedImage: ...

    def expansion(self, image: ProcessedImage) -> list[int | str]: ...
