"""Computes one image's row from its bytes, in the calling process."""

import signal
from dataclasses import dataclass

from edgeboxes.errors import ImageError
from edgeboxes.fs import redact_secrets
from edgeboxes.parameters import Parameters
from edgeboxes.sources.base import FetchedImage
from edgeboxes.store.writer import Row


def make_failed_row(image: FetchedImage, kind: str, message: str) -> Row:
    # `message` may quote a file name that is not UTF-8, which Parquet cannot store.
    text = redact_secrets(message).encode(errors="backslashreplace").decode()
    return Row(image.key, error=text, error_kind=kind)


@dataclass(frozen=True)
class Proposer:
    parameters: Parameters
    exif: str
    timeout: float

    def warm_up(self) -> None:
        # Imported here, as below, so that a driver never loads Numba or OpenCV.
        from edgeboxes.api import warm_up

        warm_up(self.parameters)

    def __call__(self, image: FetchedImage) -> Row:
        """An image that takes longer than `timeout` terminates the process with SIGALRM."""
        from edgeboxes.api import propose_decoded_image
        from edgeboxes.image.decode import decode_image

        # Python cannot interrupt a decoder or a kernel that hangs, but the default action of a
        # signal can, and arming it costs a microsecond.
        signal.setitimer(signal.ITIMER_REAL, self.timeout)
        try:
            if isinstance(image.data, ImageError):
                return make_failed_row(image, image.data.kind, str(image.data))
            decoded = decode_image(
                image.data,
                working_pixels=self.parameters.get_working_pixels,
                exif=self.exif,
                annotated_size=image.annotated_size,
            )
            boxes, scores = propose_decoded_image(decoded, self.parameters)
        except ImageError as error:
            return make_failed_row(image, error.kind, str(error))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return Row(
            image.key,
            width=decoded.width,
            height=decoded.height,
            boxes=boxes,
            scores=scores,
            exif_orientation=decoded.exif_orientation,
            exif_applied=decoded.exif_applied,
            format=decoded.format,
            xmp_orientation=decoded.xmp_orientation,
            pages=decoded.pages,
        )
